"""Mark answers right or wrong."""

import importlib
import runpy
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.grading.candidates import Clarifier
from conftuner_trl.grading.rules import RULES, AnswerKey, RuleGrader, pick_rule
from conftuner_trl.models.roles import Roles
from conftuner_trl.prompting.replies import is_cut_short, parse_reply
from conftuner_trl.records import Record, accepted, has_reply, is_gradable, without

RULE_NAMES = ("auto", *RULES)
# Takes records with `answer` filled in, and gives the keys to set in each. `correct` is None if it can't be graded.
Grader = Callable[[Sequence[Record]], list[Record]]


def get_grader(
    grader: str | Callable[..., bool | None], roles: Roles | None = None, questions: Sequence[Record] = ()
) -> Grader:
    """A grader, ready to call.

    Args:
        grader: `auto`, a rule's name, `judge`, or a function of (question, answer, references): itself, or named as
            `file.py:name`.
        roles: where the judge is.
        questions: the whole file that will be graded, which shows `auto` and `label` its classes. By default, each
            call's records are taken to be the whole file.
    """
    if grader == "judge":
        from conftuner_trl.grading.judge import Judge

        return Judge(roles or Roles())
    if isinstance(grader, str) and grader in RULE_NAMES:
        if mismatched := [
            r for r in questions if grader != "auto" and is_gradable(r) and ("expected" in r) != (grader == "json")
        ]:
            fix = "`expected` must be a JSON object" if grader == "json" else "it expects a JSON object. Use json"
            raise ConfTunerError(f"{grader} can't grade the row with id {mismatched[0].get('id')}: {fix}.")
        return RuleGrader(grader, AnswerKey.of(questions) if questions else None)
    function = _import(grader) if isinstance(grader, str) else grader

    def call(record: Record) -> bool | None:
        where = f"The grader {getattr(function, '__name__', function)}, on the question {record.get('question')!r:.80},"
        try:
            verdict = function(record.get("question"), record["answer"], accepted(record))
        except Exception as error:
            raise ConfTunerError(f"{where} raised {type(error).__name__}: {error}") from error
        if verdict not in (True, False, None):
            raise ConfTunerError(f"{where} returned {verdict!r:.60}. It must return True, False or None.")
        return None if verdict is None else bool(verdict)

    return lambda records: [{"correct": call(record)} for record in records]


def describe_auto(questions: Sequence[Record], whole_file: Sequence[Record] = ()) -> str:
    """Which rules `auto` picks for a file, or for those `questions` of it, such as "3 by number, 1 by match"."""
    key = AnswerKey.of(whole_file or questions)
    picked = Counter(pick_rule(record, key) for record in questions if is_gradable(record))
    return ", ".join(f"{count} by {name}" for name, count in picked.most_common())


def _import(name: str) -> Callable[..., bool | None]:
    location, _, attribute = name.rpartition(":")
    if not location:
        raise ConfTunerError(
            f"Unknown grader {name!r}. Use one of {', '.join(RULE_NAMES)}, judge, or file.py:function."
        )
    try:
        names = runpy.run_path(location) if location.endswith(".py") else vars(importlib.import_module(location))
    except (OSError, ImportError, SyntaxError) as error:
        raise ConfTunerError(f"Could not load the grader {name}: {error}") from error
    if not callable(names.get(attribute)):
        raise ConfTunerError(f"{location} has no function {attribute!r} to grade with.")
    return names[attribute]


def grader_identity(grader: str | Callable[..., bool | None], roles: Roles) -> str:
    """Text that changes whenever the grader does."""
    if grader == "judge":
        return str(roles.role("judge").identity())
    if not isinstance(grader, str):  # the rest of its file may be the script that calls the run
        cells = [cell.cell_contents for cell in getattr(grader, "__closure__", None) or ()]
        return _described([getattr(grader, "__code__", grader), getattr(grader, "__defaults__", None), cells])
    code = None if grader in RULE_NAMES else getattr(_import(grader), "__code__", None)
    return grader + (Path(code.co_filename).read_text(encoding="utf-8") if code else "")


def _described(value: Any) -> str:
    """Code or plain data, as text that is the same in every process. Any other object counts only by its class."""
    if isinstance(value, CodeType):
        return _described([value.co_code, value.co_names, value.co_consts])
    if isinstance(value, tuple | list | set | frozenset):
        parts = list(map(_described, value))
        return str(parts if isinstance(value, Sequence) else sorted(parts))
    return repr(value) if isinstance(value, str | bytes | int | float | None) else type(value).__name__


def grade(
    records: Sequence[Record], grader: Grader, scale: str = "percent", clarify: Clarifier | None = None
) -> list[Record]:
    """The records with `answer`, `confidence` and `correct`.

    A confidence that they already have is kept. So is the grade, if any, of a row that has nothing to grade by, or
    whose reply was cut short of its answer. Where a rule can't tell which answer a reply gave, a model says so through
    `clarify`. Without one, the row is left ungraded.
    """
    graded = [
        without(read_response(record, scale), "judge_failure", "graded_answer", "answer_unclear") for record in records
    ]
    for record in graded:
        record["correct"] = None if _can_grade(record) else record.get("correct")
    gradable = [record for record in graded if has_reply(record) and _can_grade(record)]
    verdicts = grader(gradable, clarify) if isinstance(grader, RuleGrader) else grader(gradable)
    for record, verdict in zip(gradable, verdicts, strict=True):
        record |= without(verdict, *(key for key, value in verdict.items() if value is None))
    return graded


def _can_grade(record: Record) -> bool:
    return is_gradable(record) and not is_cut_short(record)


def grade_ungraded(
    records: Sequence[Record], grader: Grader, scale: str = "percent", clarify: Clarifier | None = None
) -> list[Record]:
    """The records with a grade where they had none, and one for each field. All else in them stays as it is."""
    graded = list(records)
    needed = [i for i, record in enumerate(records) if record.get("correct") is None or "expected" in record]
    regraded = grade([without(records[i], "fields") for i in needed], grader, scale, clarify)
    for i, new in zip(needed, regraded, strict=True):
        old, verdicts = records[i], new.get("fields", {})
        graded[i] = new | {"confidence": old.get("confidence")}
        if old.get("correct") is not None:
            graded[i]["correct"] = old["correct"]
        if fields := old.get("fields", {}):
            graded[i]["fields"] = {
                name: fields.get(name, {}) | verdicts.get(name, {}) for name in {**fields, **verdicts}
            }
    return graded


def read_response(record: Record, scale: str) -> Record:
    """The record with the `answer` in its reply, and that reply's `confidence` unless it has one already."""
    reply = parse_reply(record["response"] or "", scale)
    confidence = reply.confidence if record.get("confidence") is None else record["confidence"]
    return record | {"answer": reply.answer, "confidence": confidence}
