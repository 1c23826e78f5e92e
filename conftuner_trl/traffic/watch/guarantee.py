"""The lowest confidence at which answers can be accepted with a guaranteed error rate (Learn-then-Test)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr, betainc

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.evaluation.scores import columns
from conftuner_trl.records import Record
from conftuner_trl.traffic.watch.evidence import DRAW_AN_AUDIT, Evidence, effective_size

# The thresholds, in percent, that are each given an equal share of the risk of being wrong.
_FRESH_STARTS = (99, 95, 90, 80, 70, 60, 50, 40, 30, 20, 10, 0)
_MOST_QUESTIONS = 10**9


@dataclass(frozen=True)
class Threshold:
    """A threshold, if any was found. `coverage` is the share of replies accepted, and `error` their error rate."""

    threshold: float | None
    coverage: float
    error: float | None
    accepted: int
    n: int
    explanation: str


def find_threshold(records: Sequence[Record], max_error: float, probability: float = 0.95) -> Threshold:
    """Test each whole percent from the top down with a binomial test, on the file's `Evidence`.

    A threshold that passes hands its share of the risk on to the next; one that fails loses it (the fallback
    procedure). So the chance that any passed threshold is really above `max_error` is at most `1 - probability`.
    A reply of the evidence that has no label counts as wrong, since it may have been skipped for being hard.
    """
    for name, value in (("max_error", max_error), ("probability", probability)):
        if not 0 < value < 1:
            raise ConfTunerError(f"{name} is {value:g}. Give a fraction between 0 and 1, such as 0.1 for 10%.")
    evidence = Evidence.of(records)
    confidence, correct = columns(evidence.records)
    is_wrong, graded = (correct != 1).astype(float), int((~np.isnan(correct)).sum())
    share = (1 - probability) / len(_FRESH_STARTS)
    risk, best, lowest = 0.0, None, None
    for percent in range(99, -1, -1):
        accepted = np.round(confidence * 100, 6) >= percent
        count, wrong = int(accepted.sum()), int(is_wrong[accepted].sum())
        worth = effective_size(is_wrong[accepted], evidence.groups[accepted])
        risk += share if percent in _FRESH_STARTS else 0.0
        if not count or _chance_of_so_few(wrong / count, worth, max_error) > risk:
            risk = 0.0
        elif best is None or count > best[1]:
            best = percent, count, wrong
        if count and percent in _FRESH_STARTS and (lowest is None or wrong / count < lowest[0]):
            lowest = wrong / count, count, percent, worth

    size, skipped = len(correct), len(correct) - graded
    unlabelled = f" {skipped} replies have no label, and count as wrong." * bool(skipped)
    if best:
        percent, count, wrong = best
        explanation = (
            f"Accept answers with a confidence of {percent}% or more. That covers {count / size:.1%} of "
            f"{evidence.basis} ({count} of {size}), of which {wrong / count:.1%} were wrong. With "
            f"{probability * 100:.12g}% probability, at most {max_error * 100:g}% of those accepted in such traffic "
            f"are wrong.{unlabelled}"
        )
        return Threshold(percent / 100, count / size, wrong / count, count, graded, explanation)
    if not size and any(record.get("volunteered") for record in records):
        reason = f"users chose which replies to label, so the labels say little about the others. {DRAW_AN_AUDIT}"
    elif lowest is None:
        reason = "no record has both a confidence and a grade."
    elif lowest[0] >= max_error:
        reason = f"even the best one ({lowest[2]}%) lets through {lowest[0]:.1%} wrong answers. Allow more errors."
    else:
        rate, count, percent, worth = lowest
        related = f", which as related rows are worth {worth:.0f}," * (worth < count - 0.5)
        reason = (
            f"at {percent}% or more, {rate:.1%} of answers were wrong, but {count}{related} are too few to be sure (at "
            f"that rate it takes about {_questions_needed(round(worth), rate, max_error, share)}). Label more replies."
        )
    explanation = f"No threshold keeps errors under {max_error * 100:g}%: {reason}{unlabelled}"
    return Threshold(None, 0.0, None, 0, graded, explanation)


def _chance_of_so_few(rate: float, count: float, true_rate: float) -> float:
    """The binomial chance of an error rate this low or lower, for a `count` that needn't be whole."""
    return 1.0 if rate >= 1 else float(betainc(count * (1 - rate), count * rate + 1, 1 - true_rate))


def _questions_needed(count: int, rate: float, max_error: float, risk: float) -> str:
    """How many accepted answers, wrong at that rate, would pass the test."""
    while count < _MOST_QUESTIONS:
        count = math.ceil(count * 1.02)
        if bdtr(math.ceil(rate * count - 1e-9), count, max_error) <= risk:
            return f"{count:,}"
    return f"{_MOST_QUESTIONS:,} or more"
