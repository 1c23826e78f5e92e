"""Before training: estimate how likely each row is to be right, and start the adapter as probes for that."""
