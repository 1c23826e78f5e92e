"""Mark answers right or wrong."""

import importlib
import runpy
from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import ConfTunerError
from ..records import Record
from ..replies import parse_reply
from . import rules

# Takes a record with `answer` filled in. None means that it could not be graded.
Grader = Callable[[Record], bool | None]


def auto(answer: str, references: Sequence[str]) -> bool:
    """`number` where every reference is a number, else `match`, which also handles yes and no."""
    return (rules.number if all(map(rules.is_number, references)) else rules.match)(answer, references)


RULES = {"auto": auto, "match": rules.match, "number": rules.number, "yesno": rules.yesno}


def get_grader(grader: str | Callable[..., bool | None]) -> Grader:
    """A rule's name, or a function of (question, answer, references), itself or as `file.py:name` or `module:name`."""
    if isinstance(grader, str) and grader in RULES:
        return lambda record: _apply_rule(grader, record)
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

    return call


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
        raise ConfTunerError(f"Unknown grader {name!r}. Use one of {', '.join(RULES)}, or file.py:function.")
    try:
        names = runpy.run_path(location) if location.endswith(".py") else vars(importlib.import_module(location))
    except (OSError, ImportError, SyntaxError) as error:
        raise ConfTunerError(f"Could not load the grader {name}: {error}") from error
    if not callable(names.get(attribute)):
        raise ConfTunerError(f"{location} has no function {attribute!r} to grade with.")
    return names[attribute]


def grader_identity(name: str) -> str:
    """Text that changes whenever the named grader does."""
    code = None if name in RULES else getattr(_import(name), "__code__", None)
    return name + (Path(code.co_filename).read_text(encoding="utf-8") if code else "")


def grade(records: Sequence[Record], grader: Grader, scale: str = "percent") -> list[Record]:
    """The records with `answer`, `confidence` and `correct`. A confidence that they already have is kept."""
    graded = []
    for record in records:
        record = read_response(record, scale)
        gradable = record["response"] is not None and record.get("references")
        graded.append(record | {"correct": grader(record) if gradable else None})
    return graded


def read_response(record: Record, scale: str) -> Record:
    reply = parse_reply(record["response"] or "", scale)
    confidence = reply.confidence if record.get("confidence") is None else record["confidence"]
    return record | {"answer": reply.answer, "confidence": confidence}
