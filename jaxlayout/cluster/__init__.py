"""The processes of a run: joining them, and what they must agree on."""
