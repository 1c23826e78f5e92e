"""Answer and grade a set of questions, and derive each method's records from that."""

from collections.abc import Sequence

import numpy as np

from .distributed import spread
from .generation.answering import add_logprobs, answer, p_true, state_confidence
from .generation.local import LocalModel
from .grading import grade, read_response
from .plan import Assignment
from .records import Record
from .teacher import platt

Methods = dict[str, list[Record]]


def graded_answers(model: LocalModel, work: Assignment, label: str, use_log: bool = True) -> list[Record]:
    """The model's answers, or those that the questions came with, each graded unless it already was."""
    logged = work.answered and use_log
    if logged:
        records = [read_response(record, work.prompt.scale) | {"cue_added": False} for record in work.records]
        records = spread(lambda part: add_logprobs(model, work.prompt, part, label), records)
    else:
        records = spread(lambda part: answer(model, work.prompt, part, work.max_new_tokens, label), work.records)

    def mark(part: Sequence[Record]) -> list[Record]:
        return [r if r.get("correct") is not None else grade([r], work.grader, work.prompt.scale)[0] for r in part]

    return spread(mark, records)


def _with_cue(model: LocalModel, work: Assignment, records: list[Record], again: bool = False) -> list[Record]:
    return spread(
        lambda part: state_confidence(model, work.prompt, part, f"{work.name}, adding the cue", again), records
    )


def _rated(records: list[Record], confidences: Sequence[float | None]) -> list[Record]:
    return [
        {key: value for key, value in record.items() if key != "cue_added"} | {"confidence": confidence}
        for record, confidence in zip(records, confidences, strict=True)
    ]


def untuned_methods(model: LocalModel, work: Assignment, train: list[Record], with_p_true: bool) -> Methods:
    """Every method that needs no tuning. They all rate the base model's answers; `train` must be graded."""
    base = _with_cue(model, work, graded_answers(model, work, f"{work.name}, base model"))
    correct = np.array([record["correct"] for record in train], dtype=float)
    fitted, new = (np.array([[record["logprob"] or 0.0] for record in records]) for records in (train, base))
    scaled = platt(fitted, correct, new).tolist()
    methods = {
        "base": base,
        "constant": _rated(base, [float(correct.mean())] * len(base)),
        "logprob": _rated(base, scaled),
    }
    if with_p_true:
        methods["p_true"] = _rated(base, spread(lambda part: p_true(model, part, f"{work.name}, P(True)"), base))
    return methods


def tuned_methods(model: LocalModel, work: Assignment) -> Methods:
    """`tuned` is what the model writes unaided. If it left confidences out, `tuned_cued` has the cue added."""
    records = graded_answers(model, work, f"{work.name}, tuned model", use_log=not work.gradable)
    if model.from_cue or not work.gradable:  # the cue switches such an adapter on, or follows a logged answer
        return {"tuned": _with_cue(model, work, records, again=True)}
    if any(record["confidence"] is None for record in records):
        return {"tuned": records, "tuned_cued": _with_cue(model, work, records)}
    return {"tuned": records}
