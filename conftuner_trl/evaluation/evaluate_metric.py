"""The metrics as an `evaluate` metric that needs no network."""

from typing import Any

import datasets
import evaluate

from conftuner_trl.evaluation.scores import calibration_metrics


class Calibration(evaluate.Metric):
    """`Calibration().compute(predictions=confidences, references=grades)`. Either list may hold None."""

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description="Accuracy, ECE, AUROC and Brier score of stated confidences.",
            citation="",
            inputs_description="predictions: confidences from 0 to 1. references: whether each answer was right.",
            features=datasets.Features(predictions=datasets.Value("float64"), references=datasets.Value("bool")),
        )

    def _compute(self, predictions: list[float | None], references: list[bool | None]) -> dict[str, Any]:
        return calibration_metrics(predictions, references)
