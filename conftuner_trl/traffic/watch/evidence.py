"""Which labelled replies a claim about traffic may rest on, and how much they are worth."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conftuner_trl.evaluation.scores import Array
from conftuner_trl.groups import group_numbers
from conftuner_trl.records import Record

DRAW_AN_AUDIT = "Draw a random sample with `conftuner sample LOG --size 300 --output audit.xlsx`, and fill it in."


@dataclass(frozen=True)
class Evidence:
    """Replies that stand for the traffic. Some may lack a label.

    Attributes:
        records: the replies.
        groups: a number for each, alike for those that were not drawn independently.
        basis: what they are, in words.
    """

    records: list[Record]
    groups: Array
    basis: str

    @classmethod
    def of(cls, records: Sequence[Record]) -> "Evidence":
        """The audit sample if there is one. Otherwise the whole file, unless its labels were volunteered."""
        # Each reply was drawn by itself, so a question that is asked often counts often.
        if audit := _as_far_as_labelled([record for record in records if record.get("audit")]):
            return cls(audit, np.arange(len(audit)), "the audit sample")
        is_labelled = any(record.get("correct") is not None for record in records)
        whole = list(records) if is_labelled and not any(record.get("volunteered") for record in records) else []
        return cls(whole, np.array(group_numbers(whole), dtype=int), "the file's replies")


def _as_far_as_labelled(audit: list[Record]) -> list[Record]:
    """Each reply once, without those that were drawn after the last one labelled: a labeller may stop early.

    A row's `draw` names its sample and its place in that, so a sheet may be sorted, or pasted under another.
    """
    draws, reached = [], dict[str, int]()
    for place, record in enumerate(audit):
        sample, _, number = str(record.get("draw") or "").rpartition("-")
        draws.append((sample, int(number)) if sample and number.isdecimal() else ("", place))
        if record.get("correct") is not None:
            reached[draws[-1][0]] = max(reached.get(draws[-1][0], 0), draws[-1][1])
    once: dict[object, Record] = {}
    for record, draw in zip(audit, draws, strict=True):
        if draw[1] <= reached.get(draw[0], -1):
            name = record.get("reply_id") or (draw, str(record.get("id")))
            once.setdefault((name, str(record.get("choice") or 0)), record)
    return list(once.values())


def effective_size(wrong: Array, groups: Array) -> float:
    """How many independent replies these are worth, for their error rate (Korn and Graubard's effective size).

    The replies of a group are taken to stand or fall together. If errors gather in the large groups, it is fewer still.
    """
    if not len(wrong):
        return 0.0
    sizes, errors, rate = np.bincount(groups), np.bincount(groups, wrong), wrong.mean()
    together = len(wrong) ** 2 / (sizes**2).sum()
    variance = ((errors - rate * sizes) ** 2).sum() / len(wrong) ** 2
    return float(min(together, rate * (1 - rate) / variance) if variance > 1e-15 else together)
