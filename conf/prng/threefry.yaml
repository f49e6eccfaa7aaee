# JAX's default generator.
impl: threefry2x32
