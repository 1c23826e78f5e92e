"""Compare two scorers on the same questions, with a paired bootstrap."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from conftuner_trl.evaluation.scores import Array, auroc, brier, columns, complete, ece
from conftuner_trl.groups import by_group, with_groups
from conftuner_trl.records import Record, by_question

_RESAMPLES = 1000
_FEWEST_PAIRS = 10
_STATISTICS: dict[str, Callable[[Array, Array], float | None]] = {
    "brier": lambda *pair: brier(*complete(*pair)),
    "auroc": lambda *pair: auroc(*complete(*pair)),
    "ece": lambda *pair: ece(*complete(*pair)),
    "accuracy": lambda _, correct: None if np.isnan(correct).all() else float(np.nanmean(correct)),
}


@dataclass(frozen=True)
class Difference:
    """One scorer's figure less another's, with its 95% interval."""

    value: float
    low: float
    high: float

    @property
    def sign(self) -> int:
        """1 or -1 if the whole interval is above or below zero, and otherwise 0."""
        return 1 if self.low > 1e-9 else -1 if self.high < -1e-9 else 0


Differences = dict[str, Difference]


def compare(ours: Sequence[Record], theirs: Sequence[Record]) -> Differences:
    """A paired bootstrap over the questions that both have. A figure that is undefined is left out.

    All the rows of a group are drawn together, so more turns of one chat don't narrow the intervals.
    """
    first, second = by_question(with_groups(ours)), by_question(theirs)
    groups: dict[str, list[tuple[str, ...]]] = {}
    for key in filter(second.__contains__, first):
        groups.setdefault(first[key][0]["row_group"], []).append(key)
    shared = list(groups.values())
    if len(shared) < _FEWEST_PAIRS:
        return {}
    by_side = [[[row for key in keys for row in side[key]] for keys in shared] for side in (first, second)]
    sides = [np.array(columns([row for rows in side for row in rows])) for side in by_side]
    sizes = [list(map(len, side)) for side in by_side]
    rng = np.random.default_rng(0)
    gaps = []
    for resample in range(_RESAMPLES + 1):
        drawn = rng.integers(len(shared), size=len(shared)) if resample else np.arange(len(shared))
        times = np.bincount(drawn, minlength=len(shared))
        resampled = [side.repeat(times.repeat(rows), 1) for side, rows in zip(sides, sizes, strict=True)]
        figures = np.array([[f(*side) for f in _STATISTICS.values()] for side in resampled], dtype=float)
        gaps.append(figures[0] - figures[1])
    return {
        name: Difference(float(gap[0]), *np.nanquantile(gap[1:], [0.025, 0.975]).tolist())
        for name, gap in zip(_STATISTICS, np.array(gaps).T, strict=True)
        if not np.isnan(gap[0])
    }


def chance_ece(records: Sequence[Record]) -> float:
    """The ECE that perfectly calibrated confidences like these stay under 99 times in 100, by sampling luck."""
    questions = [complete(*columns(rows))[0] for rows in by_group(records)]
    confidence, rng = np.concatenate(questions), np.random.default_rng(0)
    # The rows of a group share one draw of luck.
    luck = (rng.random(len(questions)).repeat(list(map(len, questions))) for _ in range(_RESAMPLES))
    return float(np.quantile([ece(confidence, draws < confidence) or 0.0 for draws in luck], 0.99))
