"""How well confidences match right and wrong answers. NumPy only, so that `conftuner score` starts at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.records import Record, failures

BINS = 10
Array = NDArray[Any]
Metrics = dict[str, Any]


def bin_of(confidence: Array) -> Array:
    """Each confidence's bin: one of ten, closed below, the last also holding 1. Rounding keeps 0.3 in its bin."""
    return np.minimum(np.round(confidence * BINS, 6).astype(int), BINS - 1)


def ece(confidence: Array, correct: Array) -> float | None:
    """Expected calibration error: each bin's gap between mean confidence and accuracy, weighted by its size."""
    if not len(confidence):
        return None
    return float(np.abs(np.bincount(bin_of(confidence), weights=confidence - correct)).sum() / len(confidence))


def auroc(confidence: Array, correct: Array) -> float | None:
    """The chance that a right answer has a higher confidence than a wrong one. Ties count half."""
    if correct.all() or not correct.any():
        return None
    _, level = np.unique(confidence, return_inverse=True)
    right, wrong = np.bincount(level, weights=correct), np.bincount(level, weights=1 - correct)
    return float(right @ (wrong.cumsum() - wrong / 2) / (right.sum() * wrong.sum()))


def brier(confidence: Array, correct: Array) -> float | None:
    """The mean squared gap between confidence and correctness."""
    return float(np.mean((confidence - correct) ** 2)) if len(confidence) else None


def columns(records: Sequence[Record]) -> tuple[Array, Array]:
    """Confidence and correctness as floats, with NaN where a record has none."""
    confidence, correct = (np.array([r.get(key) for r in records], dtype=float) for key in ("confidence", "correct"))
    return confidence, correct


def complete(confidence: Array, correct: Array) -> tuple[Array, Array]:
    """The pairs that have both a confidence and a grade."""
    both = ~np.isnan(confidence) & ~np.isnan(correct)
    return confidence[both], correct[both]


def calibration_metrics(confidence: Sequence[float | None] | Array, correct: Sequence[bool | None] | Array) -> Metrics:
    """Accuracy over every graded answer, and ECE, AUROC and Brier score over those that also have a confidence."""
    stated, grades = np.array(confidence, dtype=float), np.array(correct, dtype=float)
    if stated.shape != grades.shape:
        raise ConfTunerError(f"Got {len(stated)} confidences for {len(grades)} grades. Give one of each per answer.")
    parsed, graded = stated[~np.isnan(stated)], grades[~np.isnan(grades)]
    if ((parsed < 0) | (parsed > 1)).any() or not np.isin(graded, (0, 1)).all():
        raise ConfTunerError("Confidences must lie between 0 and 1, and grades must be true or false.")
    pairs = complete(stated, grades)
    return {
        "n": len(stated),
        "unparsed": len(stated) - len(parsed),
        "ungraded": len(grades) - len(graded),
        "unparsed_share": 1 - len(parsed) / len(stated) if len(stated) else None,
        "accuracy": float(graded.mean()) if len(graded) else None,
        "ece": ece(*pairs),
        "auroc": auroc(*pairs),
        "brier": brier(*pairs),
        "levels": len(np.unique(parsed)),
    }


def auroc_within(records: Sequence[Record], column: str) -> float | None:
    """The AUROC over only those pairs of a right and a wrong reply that have the same text in that column."""
    alike: dict[str, list[Record]] = {}
    for record in records:
        if isinstance(value := record.get(column), str) and value:
            alike.setdefault(value, []).append(record)
    sides = [complete(*columns(rows)) for rows in alike.values()]
    pairs = [correct.sum() * (1 - correct).sum() for _, correct in sides]
    return float(np.average([auroc(*side) or 0 for side in sides], weights=pairs)) if sum(pairs) else None


def score(records: Sequence[Record]) -> Metrics:
    """The metrics of records, with the share of replies that needed the cue added where that is known."""
    metrics = calibration_metrics(*columns(records))
    if cued := [record["cue_added"] is True for record in records if "cue_added" in record]:
        metrics["cue_added_share"] = sum(cued) / len(cued)
    if unfinished := sum(record.get("hit_token_limit") is True for record in records):
        metrics["hit_token_limit"] = unfinished
    if records and (form := records[0].get("asked_as")):
        metrics["asked_as"] = form
    if records and isinstance(seen := records[0].get("task_seen"), bool):
        metrics["seen"] = seen
    if names := dict.fromkeys(record.get("field") for record in records if isinstance(record.get("field"), str)):
        groups = {name: [record for record in records if record.get("field") == name] for name in names}
        metrics["fields"] = {name: calibration_metrics(*columns(rows)) for name, rows in groups.items()}
    if (within := auroc_within(records, "model")) is not None:
        metrics["auroc_within_writer"] = within
    if failed := failures(records):
        metrics["failures"] = dict(failed)
    return metrics
