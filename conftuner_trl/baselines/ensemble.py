"""Ensemble: sample several replies, and average the confidences that they state."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from ..evaluation import with_cue
from ..plan import Assignment, Plan
from ..records import Record, has_reply
from .samples import by_question, sampled_answers


def rate(plan: Plan, work: Assignment) -> list[Record]:
    sampling = plan.recipe.baseline.sampling(plan.recipe.training.seed)
    samples = [record for group in sampled_answers(plan.answerer, work, sampling) for record in group]
    return list(map(combine, by_question(with_cue(plan.base, work, samples), sampling)))


def combine(samples: Sequence[Record]) -> Record:
    """The commonest answer, or the first among equals, with the mean of all the stated confidences."""
    replies = [record for record in samples if has_reply(record)] or samples
    votes = Counter(record["answer"].casefold() for record in replies)
    chosen = max(replies, key=lambda record: votes[record["answer"].casefold()])
    stated = [record["confidence"] for record in replies if record["confidence"] is not None]
    return chosen | {
        "confidence": round(fmean(stated), 12) if stated else None,
        "samples": [record["response"] for record in samples],
    }
