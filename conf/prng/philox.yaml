# Faster than threefry on CPU, with the same guarantees.
impl: philox4x32
