"""Answer and grade a set of questions, and derive each method's records from that."""

from collections.abc import Sequence

import numpy as np

from .distributed import spread
from .errors import ConfTunerError
from .generation import TRANSIENT, ChatModel
from .generation.answering import add_logprobs, answer, p_true, state_confidence
from .generation.local import LocalModel
from .grading import grade, read_response
from .plan import Assignment, Plan
from .records import Record, failures, has_reply, labelled
from .replies import without_stated_confidence
from .teacher import platt

Methods = dict[str, list[Record]]


def check_failures(records: Sequence[Record], max_share: float) -> None:
    """Training fixes its rows for good, so it doesn't start on what an outage has left of them."""
    failed = sum(count for kind, count in failures(records).items() if kind in TRANSIENT)
    if failed > max_share * len(records):
        raise ConfTunerError(
            f"{failed} of {len(records)} calls met an outage or a rate limit. Run the same command to ask for just "
            "those again, or raise max_failed_share to train without them."
        )


def graded_answers(model: ChatModel, work: Assignment, label: str) -> list[Record]:
    replies = spread(lambda part: answer(model, work.prompt, part, work.max_new_tokens, label), work.records)
    return _graded(work, replies)


def _graded(work: Assignment, records: list[Record]) -> list[Record]:
    """A grade that a record already has is kept."""
    ungraded = [record for record in records if record.get("correct") is None]
    graded = iter(spread(lambda part: grade(part, work.grader, work.prompt.scale), ungraded))
    return [next(graded) if record.get("correct") is None else record for record in records]


def starting_answers(plan: Plan, work: Assignment, label: str) -> list[Record]:
    """The graded replies before tuning: those that the questions came with, the answerer's, or the base model's."""
    if work.answered:
        logged = [read_response(record, work.prompt.scale) | {"cue_added": False} for record in work.records]
        records = _graded(work, logged)
    else:
        records = graded_answers(plan.answerer, work, label)
        if plan.answerer is plan.base:
            return records
        records = [{key: value for key, value in record.items() if key != "response_ids"} for record in records]
    return spread(lambda part: add_logprobs(plan.base, work.prompt, part, label), records)


def with_cue(model: LocalModel, work: Assignment, records: list[Record], again: bool = False) -> list[Record]:
    return spread(
        lambda part: state_confidence(model, work.prompt, part, f"{work.name}, adding the cue", again), records
    )


def _by_tone(plan: Plan, records: list[Record]) -> list[Record]:
    """The judge's rating of each reply's prose. A number that the model wrote anyway is hidden from it."""
    judge = plan.rater
    assert judge
    texts = [without_stated_confidence(record["response"]) for record in records if has_reply(record)]
    ratings = ({k: v for k, v in rating.items() if v is not None} for rating in spread(judge.rate, texts))
    return [record | {"confidence": None} | (next(ratings) if has_reply(record) else {}) for record in records]


def _rated(records: list[Record], confidences: Sequence[float]) -> list[Record]:
    return [
        {key: value for key, value in record.items() if key not in ("cue_added", "rating_failure")}
        | {"confidence": confidence if has_reply(record) else None}
        for record, confidence in zip(records, confidences, strict=True)
    ]


def untuned_methods(plan: Plan, work: Assignment, train: list[Record]) -> Methods:
    """Every method that needs no tuning. `constant` and `logprob` are fitted on `train`, or else on this very set."""
    base = starting_answers(plan, work, f"{work.name}, base model")
    base = _by_tone(plan, base) if plan.rater else with_cue(plan.base, work, base)
    methods = {"base": base}
    if train := train or labelled(base):
        correct = np.array([record["correct"] for record in train], dtype=float)
        fitted, new = (np.array([[record.get("logprob") or 0.0] for record in records]) for records in (train, base))
        methods["constant"] = _rated(base, [float(correct.mean())] * len(base))
        methods["logprob"] = _rated(base, platt(fitted, correct, new).tolist())
    if plan.recipe.run.p_true:
        methods["p_true"] = _rated(base, spread(lambda part: p_true(plan.base, part, f"{work.name}, P(True)"), base))
    return methods


def tuned_methods(plan: Plan, model: LocalModel, work: Assignment, base: list[Record] | None = None) -> Methods:
    """`tuned` is what the model writes unaided. If it left confidences out, `tuned_cued` has the cue added.

    A model that gives no answers of its own rates the starting ones, which `base` holds if they are at hand.
    """
    if plan.recipe.run.black_box or not work.gradable:
        rated = base or starting_answers(plan, work, f"{work.name}, replies")
        return {"tuned": with_cue(model, work, rated, again=True)}
    records = graded_answers(model, work, f"{work.name}, tuned model")
    if plan.rater:
        return {"tuned": _by_tone(plan, records)}
    if model.from_cue:  # the cue switches such an adapter on
        return {"tuned": with_cue(model, work, records, again=True)}
    if any(record["confidence"] is None and has_reply(record) for record in records):
        return {"tuned": records, "tuned_cued": with_cue(model, work, records)}
    return {"tuned": records}


def own_answers(plan: Plan, model: LocalModel, work: Assignment) -> list[Record]:
    """The tuned model's graded replies, with the cue added where needed, for a job that will replace some."""
    if not work.gradable:
        raise ConfTunerError(f"New replies can't be graded: {work.name} has no accepted answers. Give other eval_data.")
    methods = tuned_methods(plan, model, work)
    return methods.get("tuned_cued", methods["tuned"])
