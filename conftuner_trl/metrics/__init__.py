"""Statistics of confidences and grades. Nothing here needs a model."""

from conftuner_trl.old_paths import moved_names

__getattr__ = moved_names(__name__)
