"""The trainer and its parts. Start with `loss`, `collator` and `trainer`."""

from conftuner_trl.old_paths import moved_names

__getattr__ = moved_names(__name__)
