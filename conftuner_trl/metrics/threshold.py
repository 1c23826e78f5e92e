"""The lowest confidence at which answers can be accepted with a guaranteed error rate (Learn-then-Test)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.groups import one_per_group, with_groups
from conftuner_trl.metrics.scores import columns, complete
from conftuner_trl.records import Record, audited

# The thresholds, in percent, that are each given an equal share of the risk of being wrong.
_FRESH_STARTS = (99, 95, 90, 80, 70, 60, 50, 40, 30, 20, 10, 0)
_MOST_QUESTIONS = 10**9


@dataclass(frozen=True)
class Threshold:
    """`coverage` is the share of graded answers accepted, and `error` the share of those that were wrong."""

    threshold: float | None
    coverage: float
    error: float | None
    accepted: int
    n: int
    explanation: str


def graded_sample(records: Sequence[Record]) -> tuple[list[Record], str]:
    """The rows that a guarantee may rest on, one of each group, and a sentence on what they are.

    Thumbs are a biased sample, so where some rows are an audit sample, only those count.
    """
    graded = [record for record in with_groups(records) if record.get("correct") is not None]
    if not (audit := audited(graded)):
        return one_per_group(
            graded
        ), "This assumes that the labelled rows are a random sample, which thumbs seldom are."
    blank = sum(record.get("audit") is True for record in records) - len(audit)
    unfinished = f" {blank} of its rows have no label, which biases it if they are the hard ones." * bool(blank)
    return one_per_group(audit), f"This rests on the audit sample alone.{unfinished}"


def find_threshold(records: Sequence[Record], max_error: float, probability: float = 0.95) -> Threshold:
    """Test each whole percent from the top down with an exact binomial test.

    A threshold that passes hands its share of the risk on to the next; one that fails loses it (the fallback
    procedure). So the chance that any passed threshold is really above `max_error` is at most `1 - probability`.
    A group of rows, such as the turns of one chat, counts once.
    """
    for name, value in (("max_error", max_error), ("probability", probability)):
        if not 0 < value < 1:
            raise ConfTunerError(f"{name} is {value:g}. Give a fraction between 0 and 1, such as 0.1 for 10%.")
    evidence, basis = graded_sample(records)
    confidence, correct = columns(evidence)
    graded = int((~np.isnan(correct)).sum())
    confidence, correct = complete(confidence, correct)
    share = (1 - probability) / len(_FRESH_STARTS)
    risk, best, lowest = 0.0, None, None
    for percent in range(99, -1, -1):
        accepted = correct[np.round(confidence * 100, 6) >= percent]
        count, wrong = len(accepted), int((accepted == 0).sum())
        risk += share if percent in _FRESH_STARTS else 0.0
        if not count or bdtr(wrong, count, max_error) > risk:
            risk = 0.0
        elif best is None or count > best[1]:
            best = percent, count, wrong
        if count and percent in _FRESH_STARTS and (lowest is None or wrong / count < lowest[0]):
            lowest = wrong / count, count, percent

    if best:
        percent, count, wrong = best
        explanation = (
            f"Accept answers with a confidence of {percent}% or more. That covers {count / graded:.1%} of questions "
            f"({count} of {graded}), of which {wrong / count:.1%} were wrong. With {probability * 100:.12g}% "
            f"probability, the error rate on further questions like these is at most {max_error * 100:g}%. {basis}"
        )
        return Threshold(percent / 100, count / graded, wrong / count, count, graded, explanation)
    if lowest is None:
        reason = "no record has both a confidence and a grade."
    elif lowest[0] >= max_error:
        reason = f"even the best one ({lowest[2]}%) lets through {lowest[0]:.1%} wrong answers. Allow more errors."
    else:
        rate, count, percent = lowest
        reason = (
            f"at {percent}% or more, {rate:.1%} of answers were wrong, but {count} are too few to be sure (at that "
            f"rate it takes about {_questions_needed(count, rate, max_error, share)}). Evaluate on more questions."
        )
    return Threshold(None, 0.0, None, 0, graded, f"No threshold keeps errors under {max_error * 100:g}%: {reason}")


def _questions_needed(count: int, rate: float, max_error: float, risk: float) -> str:
    """How many accepted answers, wrong at that rate, would pass the test."""
    while count < _MOST_QUESTIONS:
        count = math.ceil(count * 1.02)
        if bdtr(math.ceil(rate * count - 1e-9), count, max_error) <= risk:
            return f"{count:,}"
    return f"{_MOST_QUESTIONS:,} or more"
