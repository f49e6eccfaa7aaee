"""What a real compiler makes of a step."""
