"""Tell whether rated replies are still like those that a rater was measured on."""

from collections.abc import Mapping, Sequence
from typing import Any

from scipy.stats import ks_2samp

from conftuner_trl.groups import one_per_group
from conftuner_trl.metrics.words import OVERLAP_FEATURES, overlap_features
from conftuner_trl.records import Record

# The chance of a false alarm, shared among the traits.
_RISK = 0.02
# On a large log, any shift is significant. It counts only if the two distributions are this far apart somewhere.
_LEAST_DISTANCE = 0.15
_MOST_VALUES = 2_000


def traits(records: Sequence[Record], column: str | None) -> dict[str, list[float]]:
    """For one reply of each group: its rating in that `column`, if any, and numbers that give none of its text away."""
    found: dict[str, list[float]] = {}
    rows: list[Any] = one_per_group(record for record in records if record.get("response") is not None)
    for record in rows[:: 1 + len(rows) // _MOST_VALUES]:
        turns = [turn["content"] for turn in record.get("messages") or ()] or [record.get("question")]
        source = "\n\n".join(filter(None, [record.get("context"), *turns]))
        (overlap,) = overlap_features(source, [record["response"]])
        values = {
            "the prompts' length": len(source),
            "the replies' length": len(record["response"]),
            "the replies' share of new words": round(overlap[OVERLAP_FEATURES.index("share of new words")], 3),
        }
        for name, value in (values | ({column: record.get(column)} if column else {})).items():
            if value is not None:
                found.setdefault(name, []).append(value)
    return found


def drifted(reference: Mapping[str, list[float]], now: Mapping[str, list[float]]) -> dict[str, float]:
    """The traits that differ, by Kolmogorov and Smirnov's test, each with its distance from 0 to 1."""
    tests = {name: ks_2samp(reference[name], now[name]) for name in now if reference.get(name)}
    return {
        name: round(float(test.statistic), 3)
        for name, test in tests.items()
        if test.pvalue < _RISK / len(tests) and test.statistic >= _LEAST_DISTANCE
    }
