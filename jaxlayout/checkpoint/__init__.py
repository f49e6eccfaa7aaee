"""Checkpoints: saving, restoring, and tools that work from stored metadata without a model."""
