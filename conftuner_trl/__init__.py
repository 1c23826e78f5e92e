"""Fine-tune a language model so that the confidence it states matches how often it is right."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .ask import ConfidentModel
    from .cascade import ask_cascade
    from .collator import CorrectnessCollator
    from .config import ConfTunerConfig
    from .errors import ConfTunerError
    from .evaluate_metric import Calibration
    from .generation.roles import Roles
    from .loss import tokenized_brier_score
    from .metrics import calibration_metrics
    from .prompts import Example, Prompt
    from .trainer import ConfTunerTrainer

# Imported on first use, so that commands which need no model don't wait for torch.
_MODULES = {
    "Calibration": "evaluate_metric",
    "ConfTunerConfig": "config",
    "ConfTunerError": "errors",
    "ConfTunerTrainer": "trainer",
    "ConfidentModel": "ask",
    "CorrectnessCollator": "collator",
    "Example": "prompts",
    "Prompt": "prompts",
    "Roles": "generation.roles",
    "ask_cascade": "cascade",
    "calibration_metrics": "metrics",
    "tokenized_brier_score": "loss",
}
__all__ = [
    "Calibration",
    "ConfTunerConfig",
    "ConfTunerError",
    "ConfTunerTrainer",
    "ConfidentModel",
    "CorrectnessCollator",
    "Example",
    "Prompt",
    "Roles",
    "ask_cascade",
    "calibration_metrics",
    "tokenized_brier_score",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
