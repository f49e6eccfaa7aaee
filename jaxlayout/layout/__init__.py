"""From shapes, rules and axis sizes to a `Layout`, and from that to JAX's shardings."""
