"""The trainer and its parts. Start with `loss`, `collator` and `trainer`."""
