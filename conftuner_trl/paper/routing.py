"""Which answers to hand on, and what accuracy each share of them buys."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from conftuner_trl.evaluation.scores import Array, Metrics
from conftuner_trl.records import Record, updated

BUDGETS = tuple(step / 10 for step in range(11))


def _confidences(records: Sequence[Record]) -> Array:
    """The records' confidences, with -inf for a missing one so that it ranks lowest."""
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
    """Count the answers that were replaced, fixed and broken. Both accuracies cover those graded both times."""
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


def ranked_by(records: Sequence[Record], scores: Iterable[float | None]) -> list[Record]:
    """The records with these scores in the place of their confidence, so that the lowest are sent on first."""
    return [record | {"confidence": score} for record, score in zip(records, scores, strict=True)]
