"""Which answers to hand on, and what accuracy each share of them buys."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import logit

from conftuner_trl.groups import group_numbers
from conftuner_trl.metrics.platt import platt
from conftuner_trl.metrics.scores import Array, Metrics
from conftuner_trl.records import Record, updated

BUDGETS = tuple(step / 10 for step in range(11))
_FOLDS, _EDGE = 5, 1e-3


def _confidences(records: Sequence[Record]) -> Array:
    """No stated confidence counts as the lowest."""
    return np.array(
        [-np.inf if record["confidence"] is None else record["confidence"] for record in records], dtype=float
    )


def least_confident(records: Sequence[Record], budget: float | None, threshold: float | None) -> list[int]:
    """Indices, in order, of the answers below `threshold`: at most the share `budget` of all, lowest first."""
    confidence = _confidences(records)
    order = confidence.argsort(kind="stable")[: None if budget is None else int(budget * len(records) + 1e-9)]
    return sorted(int(i) for i in order if threshold is None or confidence[i] < threshold)


def accuracy_curve(small: Sequence[Record], strong: Sequence[Record]) -> list[float | None]:
    """Accuracy at each of `BUDGETS`, expected over the orders of ties. A failed strong call keeps the small answer."""
    graded = [i for i, record in enumerate(small) if record["correct"] is not None]
    if not graded:
        return [None] * len(BUDGETS)
    own = np.array([small[i]["correct"] for i in graded], dtype=float)
    handed = np.array([strong[i]["correct"] for i in graded], dtype=float)
    _, level = np.unique(_confidences(small)[graded], return_inverse=True)
    sent, gained = (np.bincount(level, weights).cumsum() for weights in (None, np.nan_to_num(handed - own)))
    gains = np.interp(np.array(BUDGETS) * len(own), [0, *sent], [0, *gained])
    return ((own.sum() + gains) / len(own)).tolist()


def replaced(records: Sequence[Record], new: dict[int, Record], flag: str) -> list[Record]:
    """The records with the `new` replies in place, where those have an answer. `flag` is the key that marks them."""
    merged = []
    for i, record in enumerate(records):
        if i in new and new[i]["answer"] and not new[i].get("reply_failure"):
            first = {f"first_{key}": record.get(key) for key in ("response", "answer", "confidence", "correct")}
            merged.append(updated(new[i], first | {flag: True}))
        else:
            failure = {"second_failure": new[i].get("reply_failure") or "no_answer"} if i in new else {}
            merged.append(updated(record, {flag: False, **failure}))
    return merged


def changes(merged: Sequence[Mapping[str, Any]], flag: str) -> Metrics:
    """Accuracy before and after is over the same questions: those graded both times."""
    pairs = [(record["first_correct"] if record[flag] else record["correct"], record["correct"]) for record in merged]
    graded = [pair for pair in pairs if None not in pair]
    return {
        "n": len(merged),
        flag: sum(record[flag] for record in merged),
        "failed": sum("second_failure" in record for record in merged),
        "ungraded": len(pairs) - len(graded),
        "fixed": graded.count((False, True)),
        "broken": graded.count((True, False)),
        "accuracy_before": sum(before for before, _ in graded) / len(graded) if graded else None,
        "accuracy_after": sum(after for _, after in graded) / len(graded) if graded else None,
    }


def expected_gain(pilot: Sequence[Record], strong: Sequence[Record], records: Sequence[Record]) -> Array:
    """[records] the strong model's chance of being right on each question, less the small one's.

    The strong model's chance is learned from the `pilot` questions, which it answered as `strong`. It is a curve in
    the small model's estimate, because a question that is hard for one model tends to be hard for both.
    """

    def chances(rows: Sequence[Record]) -> Array:
        return np.array([row.get("calibrated") or row["confidence"] or 0.0 for row in rows]).clip(_EDGE, 1 - _EDGE)

    def curve(rows: Sequence[Record]) -> Array:
        return np.column_stack([logit(chances(rows)), chances(rows)])

    graded = [i for i, record in enumerate(strong) if record["correct"] is not None]
    if not graded:
        return -chances(records)
    correct = np.array([strong[i]["correct"] for i in graded], dtype=float)
    return platt(curve([pilot[i] for i in graded]), correct, curve(records)) - chances(records)


def cross_fitted_gain(small: Sequence[Record], strong: Sequence[Record]) -> Array:
    """`expected_gain` for questions that both models answered, with the other folds as each one's pilot."""
    gains, folds = np.zeros(len(small)), np.array(group_numbers(small)) % _FOLDS
    for fold in np.unique(folds):
        others, own = np.flatnonzero(folds != fold).tolist(), np.flatnonzero(folds == fold).tolist()
        gains[own] = expected_gain([small[i] for i in others], [strong[i] for i in others], [small[i] for i in own])
    return gains


def ranked_by(records: Sequence[Record], scores: Iterable[float | None]) -> list[Record]:
    """The records with these scores in the place of their confidence, so that the lowest are sent on first."""
    return [record | {"confidence": score} for record, score in zip(records, scores, strict=True)]
