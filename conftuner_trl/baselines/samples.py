"""Sample several graded replies to each question."""

from collections.abc import Sequence

from ..distributed import spread
from ..generation import ChatModel, Sampling
from ..generation.answering import answer
from ..grading import grade
from ..plan import Assignment
from ..records import Record


def by_question(samples: list[Record], sampling: Sampling) -> list[list[Record]]:
    return [samples[start : start + sampling.count] for start in range(0, len(samples), sampling.count)]


def sampled_answers(model: ChatModel, work: Assignment, sampling: Sampling) -> list[list[Record]]:
    def sample(part: Sequence[Record]) -> list[list[Record]]:
        replies = answer(model, work.prompt, part, work.max_new_tokens, f"{work.name}, sampling", sampling)
        return by_question(grade(replies, work.grader, work.prompt.scale), sampling)

    return spread(sample, work.records)
