"""Fine-tune a language model so that the confidence it states matches how often it is right."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from conftuner_trl.errors import ConfTunerError
    from conftuner_trl.metrics.evaluate_metric import Calibration
    from conftuner_trl.metrics.scores import calibration_metrics
    from conftuner_trl.models.roles import Roles
    from conftuner_trl.prompting.prompts import Example, OwnPrompt, Prompt
    from conftuner_trl.prompting.sentences import mark_doubtful
    from conftuner_trl.trainer.collator import CorrectnessCollator
    from conftuner_trl.trainer.config import ConfTunerConfig
    from conftuner_trl.trainer.loss import tokenized_brier_score
    from conftuner_trl.trainer.trainer import ConfTunerTrainer
    from conftuner_trl.workflows.answer_and_grade import answer_and_grade
    from conftuner_trl.workflows.ask import ConfidentModel
    from conftuner_trl.workflows.cascade import ask_cascade
    from conftuner_trl.workflows.voting import ask_vote

# Imported on first use, so that commands which need no model don't wait for torch.
_MODULES = {
    "Calibration": "metrics.evaluate_metric",
    "ConfTunerConfig": "trainer.config",
    "ConfTunerError": "errors",
    "ConfTunerTrainer": "trainer.trainer",
    "ConfidentModel": "workflows.ask",
    "CorrectnessCollator": "trainer.collator",
    "Example": "prompting.prompts",
    "OwnPrompt": "prompting.prompts",
    "Prompt": "prompting.prompts",
    "Roles": "models.roles",
    "answer_and_grade": "workflows.answer_and_grade",
    "ask_cascade": "workflows.cascade",
    "ask_vote": "workflows.voting",
    "calibration_metrics": "metrics.scores",
    "mark_doubtful": "prompting.sentences",
    "tokenized_brier_score": "trainer.loss",
}
__all__ = [
    "Calibration",
    "ConfTunerConfig",
    "ConfTunerError",
    "ConfTunerTrainer",
    "ConfidentModel",
    "CorrectnessCollator",
    "Example",
    "OwnPrompt",
    "Prompt",
    "Roles",
    "answer_and_grade",
    "ask_cascade",
    "ask_vote",
    "calibration_metrics",
    "mark_doubtful",
    "tokenized_brier_score",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
