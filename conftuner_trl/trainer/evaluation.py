"""Evaluation and prediction in a trainer: our metrics beside the user's, by set and over all sets."""

from collections import defaultdict
from statistics import fmean
from typing import Any

import torch

from conftuner_trl.evaluation.scores import Metrics, calibration_metrics

_LOGGED = ("ece", "auroc", "brier", "levels")
_TIMINGS = ("runtime", "samples_per_second", "steps_per_second", "model_preparation_time")


class CalibrationEvaluation:
    """Goes before `SFTTrainer` in a class's bases.

    Attributes:
        evaluated: the metrics of each set, by the step whose weights were evaluated.
    """

    evaluated: dict[int, dict[str, Metrics]]
    _stated_and_correct: list[torch.Tensor]

    def results(self: Any) -> dict[str, Any] | None:
        """The metrics of the present weights, for the model card, if they have been evaluated."""
        sets = self.evaluated[self._step_of_weights()]
        return {"metrics": {name: {"tuned": found} for name, found in sets.items()}} if sets else None

    def _step_of_weights(self: Any) -> int:
        best = self.state.best_model_checkpoint if self.args.load_best_model_at_end and not self.is_in_train else None
        return int(best.rpartition("-")[2]) if best else self.state.global_step

    def prediction_step(
        self: Any, model: Any, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Any, Any, Any]:
        """Predictions are the confidences written after the cue, choosing greedily among valid tokens."""
        inputs = self.to_device(inputs)
        with torch.no_grad(), self.compute_loss_context_manager():
            loss, outputs = self.compute_loss(model, inputs, return_outputs=True)
        pairs = torch.stack([outputs["confidence"], inputs["correct"]], 1)
        self._stated_and_correct.append(self.accelerator.gather_for_metrics(pairs).cpu())
        return (loss, None, None) if prediction_loss_only else (loss, outputs["confidence"], inputs["correct"])

    def evaluation_loop(self: Any, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        """Add each term of the loss and our metrics to those of `compute_metrics`, all under the set's prefix."""
        self._stated_and_correct = []
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)  # type: ignore[misc]
        stated, correct = torch.cat(self._stated_and_correct).T.numpy()
        found = calibration_metrics(stated, correct.round())  # a collator may have smoothed the labels
        if found["accuracy"] is not None:
            self.evaluated[self._step_of_weights()][metric_key_prefix] = found
        ours = self.take_evaluated_terms() | {key: found[key] for key in _LOGGED if found[key] is not None}
        for name, value in ours.items():
            output.metrics.setdefault(f"{metric_key_prefix}_{name}", value)
        return output

    def evaluate(
        self: Any, eval_dataset: Any = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """With several sets, each metric is also given as its mean over them, under the name that one set's has."""
        metrics = super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)  # type: ignore[misc]
        if not isinstance(sets := self.eval_dataset if eval_dataset is None else eval_dataset, dict):
            return metrics
        prefixes, by_name = [f"{metric_key_prefix}_{name}_" for name in sets], defaultdict(list)
        for key, value in metrics.items():
            prefix = max(filter(key.startswith, prefixes), key=len, default=None)
            if prefix and not key.endswith(_TIMINGS) and isinstance(value, int | float):
                by_name[f"{metric_key_prefix}_{key.removeprefix(prefix)}"].append(value)
        means = {key: fmean(values) for key, values in by_name.items() if key not in metrics}
        self.log(dict(means))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, means)
        return metrics | means

    def predict(self: Any, test_dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """The stated confidence of every row, in order. A row needs a reply, and no label."""
        return super().predict(self.encode_dataset(test_dataset, needs_labels=False), *args, **kwargs)  # type: ignore[misc]
