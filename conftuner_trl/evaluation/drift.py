"""Describe a rater's traffic in numbers, so that later traffic can be checked for drift."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from conftuner_trl.evaluation.overlap import OVERLAP_FEATURES, overlap_features
from conftuner_trl.groups import group_numbers
from conftuner_trl.records import Record, whole_question

_MOST_VALUES = 2_000


@dataclass(frozen=True)
class Traffic:
    """Numbers that describe some replies, and give none of their text away. Each reply counts, repeated or not.

    Attributes:
        traits: the sorted values of each trait.
        groups: for each trait, how many independent groups of replies those come from.
        commonest: how many replies answer the commonest prompt, and how many don't.
    """

    traits: dict[str, list[float]]
    groups: dict[str, int] = field(default_factory=dict)
    commonest: Sequence[int] = ()

    @classmethod
    def of(cls, rated: Sequence[Record], others: Sequence[Record] = ()) -> "Traffic":
        """Describe the `rated` replies. The `others` count only towards the traits that need no rating."""
        rows = [(r, i < len(rated)) for i, r in enumerate([*rated, *others]) if r.get("response") is not None]
        rows = random.Random(0).sample(rows, _MOST_VALUES) if len(rows) > _MOST_VALUES else rows
        values: dict[str, list[float]] = {}
        groups: dict[str, set[int]] = {}
        for (record, is_rated), group in zip(rows, group_numbers([record for record, _ in rows]), strict=True):
            ratings = {name: record.get(name) for name in ("confidence", "calibrated") if is_rated}
            for name, value in (_traits(record) | ratings).items():
                if isinstance(value, int | float):
                    values.setdefault(name, []).append(value)
                    groups.setdefault(name, set()).add(group)
        most = max(Counter(key for record, _ in rows if (key := whole_question(record))[0]).values(), default=0)
        traits = {name: sorted(found) for name, found in values.items()}
        return cls(traits, {name: len(found) for name, found in groups.items()}, [most, len(rows) - most])


def _traits(record: Record) -> dict[str, Any]:
    turns = [turn["content"] for turn in record.get("messages") or ()] or [record.get("question")]
    source, reply = "\n\n".join(filter(None, [record.get("context"), *turns])), record["response"] or ""
    (overlap,) = overlap_features(source, [reply])
    return {
        "the prompts' length": len(source),
        "the replies' length": len(reply),
        "the replies' share of new words": round(overlap[OVERLAP_FEATURES.index("share of new words")], 3),
    }
