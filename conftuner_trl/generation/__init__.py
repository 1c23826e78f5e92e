"""Get replies from a model."""
