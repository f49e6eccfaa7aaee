"""Train an unmodified JAX model on any mesh, from YAML, with the same result."""
