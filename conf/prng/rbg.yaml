# The compiler's own generator: fast on TPU, but its bits may vary with the mesh.
impl: rbg
