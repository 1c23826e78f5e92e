"""The path under which checkpoints of format version 1 pickled their `training_args.bin`."""

from conftuner_trl.trainer.config import ConfTunerConfig

__all__ = ["ConfTunerConfig"]
