"""The confidences that need no tuning and no further pass of a model, and records regrouped by part."""

from collections.abc import Sequence

import numpy as np

from conftuner_trl.evaluation.logistic import platt
from conftuner_trl.evaluation.scores import auroc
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
    """The records, each with the accuracy of the graded `train` records as its confidence."""
    return with_confidences(records, [float(np.mean([bool(record["correct"]) for record in train]))] * len(records))


def logprob(train: Sequence[Record], records: Sequence[Record]) -> list[Record]:
    """The records, rated by Platt-scaled log-probability: the sum, mean or least, whichever ranks `train` best."""

    def column(rows: Sequence[Record], key: str) -> np.ndarray:
        return np.array([[row.get(key) or 0.0] for row in rows], dtype=float)

    correct = np.array([record["correct"] for record in train], dtype=float)
    keys = [key for key in _LOGPROB_KEYS if key == "logprob" or all(key in record for record in train)]
    tasks = np.array([str(record.get("row_task")) for record in train])

    def ranking(key: str) -> float:
        scores = column(train, key)[:, 0]
        return sum(auroc(scores[tasks == task], correct[tasks == task]) or 0 for task in np.unique(tasks))

    best = max(keys, key=ranking)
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
