"""Run many rows through a model while computing what they share only once."""
