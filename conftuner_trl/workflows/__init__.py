"""Whole jobs, one for each command that needs a model or reads a run."""
