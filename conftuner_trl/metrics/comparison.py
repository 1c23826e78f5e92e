"""Compare two methods on the same questions, with a paired bootstrap."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from conftuner_trl.metrics.scores import Array, auroc, brier, columns, complete, ece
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
    """One method's figure less another's, with its 95% interval."""

    value: float
    low: float
    high: float

    @property
    def sign(self) -> int:
        """0 where the interval includes no difference."""
        return 1 if self.low > 1e-9 else -1 if self.high < -1e-9 else 0


Differences = dict[str, Difference]


def compare(ours: Sequence[Record], theirs: Sequence[Record]) -> Differences:
    """A paired bootstrap over the questions that both have. A figure that is undefined is left out.

    All the rows of a question are drawn together, so repeating a question doesn't narrow the intervals.
    """
    first, second = by_question(ours), by_question(theirs)
    shared = [key for key in first if key in second]
    if len(shared) < _FEWEST_PAIRS:
        return {}
    sides = [np.array(columns([row for key in shared for row in side[key]])) for side in (first, second)]
    sizes = [[len(side[key]) for key in shared] for side in (first, second)]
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
    questions = [complete(*columns(rows))[0] for rows in by_question(records).values()]
    confidence, rng = np.concatenate(questions), np.random.default_rng(0)
    # The rows of a question share one draw of luck.
    luck = (rng.random(len(questions)).repeat(list(map(len, questions))) for _ in range(_RESAMPLES))
    return float(np.quantile([ece(confidence, draws < confidence) or 0.0 for draws in luck], 0.99))
