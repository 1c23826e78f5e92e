"""Mark answers right or wrong."""

import importlib
import runpy
from collections.abc import Callable, Sequence
from pathlib import Path

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.grading import rules
from conftuner_trl.grading.judge import Judge
from conftuner_trl.models.roles import Roles
from conftuner_trl.prompting.replies import parse_reply
from conftuner_trl.records import Record, has_reply, without

# Takes records with `answer` filled in, and gives the keys to set in each. `correct` is None if it can't be graded.
Grader = Callable[[Sequence[Record]], list[Record]]


def auto(answer: str, references: Sequence[str]) -> bool:
    """`number` where every reference is a number, else `match`, which also handles yes and no."""
    return (rules.number if all(map(rules.is_number, references)) else rules.match)(answer, references)


RULES = {"auto": auto, "match": rules.match, "number": rules.number, "yesno": rules.yesno}


def get_grader(grader: str | Callable[..., bool | None], roles: Roles | None = None) -> Grader:
    """A rule's name, `judge`, or a function of (question, answer, references): itself, or named as `file.py:name`."""
    if grader == "judge":
        return Judge(roles or Roles())
    if isinstance(grader, str) and grader in RULES:
        return lambda records: [{"correct": _apply_rule(grader, record)} for record in records]
    function = _import(grader) if isinstance(grader, str) else grader

    def call(record: Record) -> bool | None:
        where = f"The grader {getattr(function, '__name__', function)}, on the question {record.get('question')!r:.80},"
        try:
            verdict = function(record.get("question"), record["answer"], record["references"])
        except Exception as error:
            raise ConfTunerError(f"{where} raised {type(error).__name__}: {error}") from error
        if verdict not in (True, False, None):
            raise ConfTunerError(f"{where} returned {verdict!r:.60}. It must return True, False or None.")
        return None if verdict is None else bool(verdict)

    return lambda records: [{"correct": call(record)} for record in records]


def _apply_rule(name: str, record: Record) -> bool | None:
    references = record["references"]
    if name == "number" and not any(map(rules.numbers_in, references)):
        return None
    if name == "yesno" and all(rules.read_yes_no(reference) is None for reference in references):
        return None
    return RULES[name](record["answer"], references)


def _import(name: str) -> Callable[..., bool | None]:
    location, _, attribute = name.rpartition(":")
    if not location:
        raise ConfTunerError(f"Unknown grader {name!r}. Use one of {', '.join(RULES)}, judge, or file.py:function.")
    try:
        names = runpy.run_path(location) if location.endswith(".py") else vars(importlib.import_module(location))
    except (OSError, ImportError, SyntaxError) as error:
        raise ConfTunerError(f"Could not load the grader {name}: {error}") from error
    if not callable(names.get(attribute)):
        raise ConfTunerError(f"{location} has no function {attribute!r} to grade with.")
    return names[attribute]


def grader_identity(name: str, roles: Roles) -> str:
    """Text that changes whenever the named grader does."""
    if name == "judge":
        return str(roles.role("judge").identity())
    code = None if name in RULES else getattr(_import(name), "__code__", None)
    return name + (Path(code.co_filename).read_text(encoding="utf-8") if code else "")


def grade(records: Sequence[Record], grader: Grader, scale: str = "percent") -> list[Record]:
    """The records with `answer`, `confidence` and `correct`. A confidence that they already have is kept."""
    graded = [read_response(record, scale) | {"correct": None} for record in records]
    for record in graded:
        record.pop("judge_failure", None)
    gradable = [record for record in graded if has_reply(record) and record.get("references")]
    for record, verdict in zip(gradable, grader(gradable), strict=True):
        record |= without(verdict, *(key for key, value in verdict.items() if value is None))
    return graded


def read_response(record: Record, scale: str) -> Record:
    """The record with the `answer` in its reply, and that reply's `confidence` unless it has one already."""
    reply = parse_reply(record["response"] or "", scale)
    confidence = reply.confidence if record.get("confidence") is None else record["confidence"]
    return record | {"answer": reply.answer, "confidence": confidence}
