"""The graders that need no model, by name, and `auto`'s choice among them. A new one is added to `RULES`."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from conftuner_trl.grading.choice import LETTERS, choice, label, options_in
from conftuner_trl.grading.fields import grade_fields
from conftuner_trl.grading.match import match
from conftuner_trl.grading.number import has_number, is_number, number
from conftuner_trl.grading.yesno import is_yes_or_no, read_yes_no, yesno
from conftuner_trl.prompting.final_answer import final_answer
from conftuner_trl.prompting.replies import parse_reply
from conftuner_trl.records import Record, question_key

# Without a column named `label`, references are classes if there are this few, with this many questions for each.
_MOST_CLASSES, _LEAST_QUESTIONS_EACH = 100, 10


@dataclass(frozen=True)
class AnswerKey:
    """What a file's references show when they are taken together.

    Attributes:
        classes: every distinct reference.
        is_labels: whether they are the classes of a classification.
        is_letters: whether they are all letters of options.
    """

    classes: frozenset[str] = frozenset()
    is_labels: bool = False
    is_letters: bool = False

    @classmethod
    def of(cls, records: Sequence[Record]) -> "AnswerKey":
        """The key of a file with these records."""
        keyed = [record for record in records if record.get("references")]
        classes = frozenset(reference for record in keyed for reference in record["references"])
        is_named = all([str(record.get("label")).strip()] == record["references"] for record in keyed)
        is_few = 1 < len(classes) <= min(_MOST_CLASSES, len(set(map(question_key, keyed))) / _LEAST_QUESTIONS_EACH)
        is_single = all(len(record["references"]) == 1 for record in keyed)
        is_labels = is_named or (is_few and is_single and not all(map(is_number, classes)))
        return cls(classes, bool(keyed) and is_labels, bool(keyed) and classes <= set(LETTERS))


# A rule gives the keys to set in a record: `correct`, which is None if the record can't be graded that way.
Rule = Callable[[Record, AnswerKey], Record]


def _final(record: Record, gives_answer: Callable[[str], bool]) -> str:
    """The part of the answer that the reply settles on, if the rule can read an answer in that. Else all of it."""
    final = final_answer(record["answer"])
    return final if final == record["answer"] or gives_answer(final) else record["answer"]


def _match(record: Record, key: AnswerKey) -> Record:
    return {"correct": match(final_answer(record["answer"]), record["references"], record.get("question") or "")}


def _number(record: Record, key: AnswerKey) -> Record:
    if not any(map(has_number, record["references"])):
        return {"correct": None}
    is_final = parse_reply(record["response"] or "").is_labelled
    if (final := _final(record, has_number)) != record["answer"] and "\\boxed" not in record["answer"]:
        return {"correct": number(final, record["references"], is_final=False)}
    if number(record["answer"], record["references"], is_final):
        return {"correct": True}
    # One plain sentence is no worked solution, so its number needn't come last: "In 1969, during Apollo 11".
    is_prose = not is_final and not re.search(r"[=+*×/^\\\n]|\. |\d - \d|\d, \d", record["answer"])
    clauses = record["answer"].split(", ")[:-1] if is_prose else []
    return {"correct": any(number(clause, record["references"], False) for clause in clauses[:1])}


def _yesno(record: Record, key: AnswerKey) -> Record:
    gradable = any(read_yes_no(reference) is not None for reference in record["references"])
    answer = _final(record, lambda text: read_yes_no(text) is not None)
    return {"correct": yesno(answer, record["references"]) if gradable else None}


def _choice(record: Record, key: AnswerKey) -> Record:
    options = _options(record)
    answer = _final(record, lambda text: choice(text, list(options or LETTERS), options))
    return {"correct": choice(answer, record["references"], options)}


def _label(record: Record, key: AnswerKey) -> Record:
    answer = _final(record, lambda text: label(text, list(key.classes), key.classes))
    return {"correct": label(answer, record["references"], key.classes)}


def _json(record: Record, key: AnswerKey) -> Record:
    correct, fields = grade_fields(record["response"] or "", record["expected"])
    return {"correct": correct, "fields": {name: {"correct": verdict} for name, verdict in fields.items()}}


RULES: dict[str, Rule] = {
    "match": _match,
    "number": _number,
    "yesno": _yesno,
    "choice": _choice,
    "label": _label,
    "json": _json,
}


def pick_rule(record: Record, key: AnswerKey) -> str:
    """The name of the rule that `auto` grades the record by."""
    if "expected" in record:
        return "json"
    references, options = record["references"], _options(record)
    if (
        record.get("choices")
        or key.is_letters
        or (options and all(re.fullmatch(r"\(?[A-J]\)?", r) for r in references))
    ):
        return "choice"
    if all(map(is_yes_or_no, key.classes if key.is_labels else references)):
        return "yesno"
    if key.is_labels:
        return "label"
    return "number" if all(map(is_number, references)) else "match"


def _options(record: Record) -> dict[str, str]:
    return record.get("choices") or options_in(record.get("question") or "")
