"""Pure functions from a config to the jitted step."""
