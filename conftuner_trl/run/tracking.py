"""Send a run's final comparison to the trackers that `report_to` names."""

import logging
from dataclasses import dataclass
from typing import Any

from transformers import TrainerControl, TrainerState
from transformers.integrations import get_reporting_integration_callbacks

from conftuner_trl.evaluation.overview import Results

logger = logging.getLogger(__name__)


@dataclass
class Trackers:
    """The trackers' callbacks, and the step that they had reached."""

    callbacks: list[Any]
    state: TrainerState

    @classmethod
    def of(cls, trainer: Any) -> "Trackers":
        """Those that the trainer logged to, so that the comparison joins its curves."""
        kinds = tuple(get_reporting_integration_callbacks(trainer.args.report_to))
        return cls([found for found in trainer.callback_handler.callbacks if isinstance(found, kinds)], trainer.state)

    @classmethod
    def started(cls, args: Any) -> "Trackers":
        """New ones, for a job that had no trainer."""
        found = cls([kind() for kind in get_reporting_integration_callbacks(args.report_to)], TrainerState())
        found._call("on_train_begin", args)
        return found

    def log(self, args: Any, results: Results) -> None:
        """Log each number as `eval/SET/METHOD/METRIC`."""
        logs = {
            f"eval_{name}/{method}/{metric}": value
            for name, methods in results.items()
            for method, metrics in methods.items()
            for metric, value in metrics.items()
            if type(value) in (int, float)
        }
        self._call("on_log", args, logs=logs)

    def _call(self, event: str, args: Any, **more: Any) -> None:
        for callback in self.callbacks:
            try:
                getattr(callback, event)(args, self.state, TrainerControl(), **more)
            except Exception as error:  # each tracker has errors of its own, and none may cost the run its results
                logger.warning(f"Warning: {type(callback).__name__} didn't take the results: {error}")
