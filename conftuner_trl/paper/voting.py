"""A vote among sampled answers, weighted by their confidence, which stops as soon as one answer is sure enough."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from conftuner_trl.errors import ConfTunerError, check_fraction
from conftuner_trl.hub.confident_model import Answer, ConfidentModel
from conftuner_trl.models.answering import answer
from conftuner_trl.models.chat import Sampling
from conftuner_trl.paper.agreement import by_answer
from conftuner_trl.prompting.replies import is_cut_short
from conftuner_trl.records import Record, has_reply
from conftuner_trl.run.samples import VOTE_TEMPERATURE

THRESHOLD, MAX_ANSWERS = 0.4, 5
# Gives one more rated reply to each of the questions with those indices.
Draw = Callable[[list[int], Sampling], list[Record]]


def weight_of(record: Record) -> float:
    """A reply's weight in a vote: its `calibrated`, or else its stated confidence, or else 0."""
    return (record["confidence"] if record.get("calibrated") is None else record["calibrated"]) or 0.0


def tally(replies: Sequence[Record], weight: Callable[[Record], float] = weight_of) -> tuple[Record, float]:
    """The first reply with the winning answer, and that answer's support: 1 less the product of its replies' doubts."""
    groups = by_answer([reply for reply in replies if has_reply(reply) and reply["answer"] and not is_cut_short(reply)])
    supports = [(alike[0], 1 - math.prod(1 - weight(reply) for reply in alike)) for alike in groups]
    return max(supports, key=lambda pair: pair[1], default=(replies[0], 0.0))


def gather_votes(first: Sequence[Record], draw: Draw, threshold: float, max_answers: int) -> list[list[Record]]:
    """For each question, its `first` reply and those that were sampled until an answer had that much support."""
    check_fraction("threshold", threshold)
    if max_answers < 1:
        raise ConfTunerError(f"max_answers is {max_answers}. It must be 1 or more.")
    votes = [[record] for record in first]
    for seed in range(1, max_answers):
        if unsure := [i for i, replies in enumerate(votes) if tally(replies)[1] < threshold - 1e-9]:
            for i, reply in zip(unsure, draw(unsure, Sampling(1, VOTE_TEMPERATURE, seed=seed)), strict=True):
                votes[i].append(reply)
    return votes


def tokens_in(replies: Sequence[Record]) -> int:
    """How many tokens were generated for the replies."""
    return sum(len(reply.get("response_ids") or ()) for reply in replies)


@dataclass(frozen=True)
class Voted(Answer):
    """The winning reply with its own ratings, all the `answers` that were given, and the `tokens` that they took."""

    answers: Sequence[str] = ()
    tokens: int = 0


def ask_vote(
    model: ConfidentModel,
    question: str,
    context: str | None = None,
    threshold: float = THRESHOLD,
    max_answers: int = MAX_ANSWERS,
) -> Voted:
    """Answer one question by a vote. The model's own threshold for abstaining applies to the winning reply."""
    if not model.spec.writes or model.served:
        raise ConfTunerError("A vote needs a model that writes its own replies, in this process.")
    if not question.strip():
        raise ConfTunerError("The question is empty.")
    asked: Record = {"question": question.strip(), "context": context, "response": None}

    def draw(_: list[int], sampling: Sampling) -> list[Record]:
        sampled = answer(model.writer, model.prompt, [asked], model.max_new_tokens, sampling=sampling)
        return list(map(model.with_abstention, model.rater.rate(model.rater.stated(sampled, [True]))))

    (replies,) = gather_votes(model.rate_records([asked]), draw, threshold, max_answers)
    won = Answer.of(tally(replies)[0])
    return Voted(**vars(won), answers=[reply["answer"] for reply in replies], tokens=tokens_in(replies))
