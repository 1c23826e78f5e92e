"""The confidences that need no tuning and no further pass of a model, and records regrouped by field."""

from collections.abc import Sequence

import numpy as np

from conftuner_trl.metrics.platt import platt
from conftuner_trl.metrics.scores import auroc
from conftuner_trl.records import Record, has_reply, updated, without

_LOGPROB_KEYS = ("logprob", "mean_logprob", "least_logprob")


def with_confidences(records: Sequence[Record], confidences: Sequence[float | None]) -> list[Record]:
    """The same replies, with these confidences."""
    return [
        without(record, "cue_added", "rating_failure", "calibrated", "fields", "token_logprobs")
        | {"confidence": confidence if has_reply(record) else None}
        for record, confidence in zip(records, confidences, strict=True)
    ]


def constant(train: Sequence[Record], records: Sequence[Record]) -> list[Record]:
    """Every reply gets the accuracy of the graded `train` records."""
    return with_confidences(records, [float(np.mean([bool(record["correct"]) for record in train]))] * len(records))


def logprob(train: Sequence[Record], records: Sequence[Record]) -> list[Record]:
    """The summed, mean or least token log-probability, whichever ranks `train` best, Platt-scaled on it."""

    def column(rows: Sequence[Record], key: str) -> np.ndarray:
        return np.array([[row.get(key) or 0.0] for row in rows], dtype=float)

    correct = np.array([record["correct"] for record in train], dtype=float)
    keys = [key for key in _LOGPROB_KEYS if key == "logprob" or all(key in record for record in train)]
    best = max(keys, key=lambda key: auroc(column(train, key)[:, 0], correct) or 0)
    return with_confidences(records, platt(column(train, best), correct, column(records, best)).tolist())


def by_field(records: Sequence[Record]) -> list[Record]:
    """One record for each graded field, named by `field`, with that field's grade, ratings and log-probabilities."""
    kept = ("id", "row_group", "question", "messages", "context", "response")
    return [
        updated({key: record.get(key) for key in kept if key in record} | {"field": name, "confidence": None}, field)
        for record in records
        for name, field in record.get("fields", {}).items()
        if field.get("correct") is not None
    ]
