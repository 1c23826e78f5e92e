"""Models that reply, local or behind an endpoint, and the cache of their replies."""
