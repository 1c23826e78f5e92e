"""Fine-tune a language model so that the confidence it states matches how often it is right."""

from typing import TYPE_CHECKING, Any

from conftuner_trl.wings import find

if TYPE_CHECKING:
    from conftuner_trl.adapters.spec import Spec
    from conftuner_trl.errors import ConfTunerError
    from conftuner_trl.evaluation.evaluate_metric import Calibration
    from conftuner_trl.evaluation.overview import Results
    from conftuner_trl.evaluation.scores import calibration_metrics
    from conftuner_trl.hub.confident_model import ConfidentModel
    from conftuner_trl.models.roles import Roles
    from conftuner_trl.prompting.prompts import Example, OwnPrompt, Prompt
    from conftuner_trl.prompting.replies import parse_reply
    from conftuner_trl.run.answer_and_grade import answer_and_grade
    from conftuner_trl.run.recipe import Recipe, parse_recipe
    from conftuner_trl.run.stages import Run
    from conftuner_trl.terminal import command_line
    from conftuner_trl.trainer.collator import CorrectnessCollator
    from conftuner_trl.trainer.config import ConfTunerConfig
    from conftuner_trl.trainer.loss import tokenized_brier_score
    from conftuner_trl.trainer.trainer import ConfTunerTrainer

# Imported on first use, so that commands which need no model don't wait for torch.
_MODULES = {
    "Calibration": "evaluation.evaluate_metric",
    "ConfTunerConfig": "trainer.config",
    "ConfTunerError": "errors",
    "ConfTunerTrainer": "trainer.trainer",
    "ConfidentModel": "hub.confident_model",
    "CorrectnessCollator": "trainer.collator",
    "Example": "prompting.prompts",
    "OwnPrompt": "prompting.prompts",
    "Prompt": "prompting.prompts",
    "Recipe": "run.recipe",
    "Results": "evaluation.overview",
    "Roles": "models.roles",
    "Run": "run.stages",
    "Spec": "adapters.spec",
    "answer_and_grade": "run.answer_and_grade",
    "calibration_metrics": "evaluation.scores",
    "command_line": "terminal",
    "parse_recipe": "run.recipe",
    "parse_reply": "prompting.replies",
    "tokenized_brier_score": "trainer.loss",
    "ask_cascade": "paper.cascade",
    "ask_vote": "paper.voting",
    "mark_doubtful": "traffic.verifier.sentences",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return find(f"{_MODULES[name]}:{name}", name)
