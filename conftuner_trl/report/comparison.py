"""Compare two methods on the same questions, and say in plain words what that means."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..metrics import Array, Metrics, auroc, brier, columns, complete, ece
from ..records import Record

_RESAMPLES = 1000
_FEWEST_PAIRS = 10
_MAX_ECE = 0.1
_TITLES = {"base": "the base model's", "constant": "a constant", "logprob": "log-probabilities", "p_true": "P(True)"}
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


def _sign(differences: Differences, name: str) -> int:
    return differences[name].sign if name in differences else 0


def findings(comparisons: dict[str, Differences]) -> list[str]:
    """One sentence for each other method, judged by the Brier score, and one on accuracy."""
    sentences = []
    for name, differences in comparisons.items():
        title = _TITLES.get(name, name)
        if "brier" not in differences:
            sentences.append(f"It can't be compared with {title}: too few questions have a confidence in both.")
            continue
        judgement = ("not clearly different from", "worse than", "better than")[differences["brier"].sign]
        ranking = ("", ", and ranks answers better", ", and ranks answers worse")[_sign(differences, "auroc")]
        sentences.append(f"The confidence is {judgement} {title}{ranking}.")
    if change := comparisons.get("base", {}).get("accuracy"):
        moved = ("did not clearly change", "rose", "fell")[change.sign]
        interval = f"95% interval {change.low * 100:+.1f} to {change.high * 100:+.1f}"
        sentences.append(f"Accuracy {moved}: {change.value * 100:+.1f} points ({interval}).")
    return sentences


def verdict(metrics: Metrics, comparisons: dict[str, Differences]) -> tuple[bool, str]:
    """Whether the method is fit to ship, and the first reason against."""
    constant = comparisons["constant"]
    objections = {
        "there are too few graded right and wrong answers with a confidence to judge": "auroc" not in constant,
        "the confidence is not clearly better than a constant": not (
            _sign(constant, "brier") < 0 < _sign(constant, "auroc")
        ),
        "accuracy fell": _sign(comparisons.get("base", {}), "accuracy") < 0,
        "the base model's confidence is better": _sign(comparisons.get("base", {}), "brier") > 0,
        "log-probabilities, which need no tuning, do better": _sign(comparisons.get("logprob", {}), "brier") > 0,
        "the stated confidence is off by more than 10 points on average": (metrics["ece"] or 0) > _MAX_ECE,
        "more than 1% of replies state no confidence": metrics["unparsed_share"] > 0.01,
    }
    for objection, holds in objections.items():
        if holds:
            return False, f"Not fit to ship: {objection}."
    return True, "Fit to ship on questions like these: the confidence is calibrated and tells right from wrong."
