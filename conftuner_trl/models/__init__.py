"""Models that reply, local or behind an endpoint, and the cache of their replies."""

from conftuner_trl.old_paths import moved_names

__getattr__ = moved_names(__name__)
