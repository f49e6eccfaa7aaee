"""What a traced function does. Nothing else knows the primitives of JAX."""
