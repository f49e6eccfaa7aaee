"""What a run will hold and cost, worked out before it starts."""
