"""Compare two methods on the same questions, with a paired bootstrap."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from conftuner_trl.metrics.scores import Array, auroc, brier, columns, complete, ece
from conftuner_trl.records import Record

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


def _by_question(records: Sequence[Record]) -> dict[Any, Record]:
    seen: Counter[str] = Counter()
    keyed = {}
    for record in records:
        name = str(record.get("question") or record.get("id"))
        seen[name] += 1
        keyed[name, seen[name]] = record
    return keyed


def compare(ours: Sequence[Record], theirs: Sequence[Record]) -> Differences:
    """A paired bootstrap over the questions that both have. A figure that is undefined is left out."""
    first, second = _by_question(ours), _by_question(theirs)
    shared = [key for key in first if key in second]
    if len(shared) < _FEWEST_PAIRS:
        return {}
    sides = [np.array(columns([side[key] for key in shared])) for side in (first, second)]
    rng = np.random.default_rng(0)
    gaps = []
    for resample in range(_RESAMPLES + 1):
        drawn = rng.integers(len(shared), size=len(shared)) if resample else np.arange(len(shared))
        figures = np.array([[f(*side[:, drawn]) for f in _STATISTICS.values()] for side in sides], dtype=float)
        gaps.append(figures[0] - figures[1])
    return {
        name: Difference(float(gap[0]), *np.nanquantile(gap[1:], [0.025, 0.975]).tolist())
        for name, gap in zip(_STATISTICS, np.array(gaps).T, strict=True)
        if not np.isnan(gap[0])
    }
