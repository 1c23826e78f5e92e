"""The graders that go by a rule, by name, and `auto`'s choice among them. A new one is added to `RULES`."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from conftuner_trl.grading.candidates import Candidates, Clarifier, boxed
from conftuner_trl.grading.choice import LETTERS, find_class, find_option, options_in
from conftuner_trl.grading.match import match
from conftuner_trl.grading.maths import is_maths, same_maths, without_text_commands
from conftuner_trl.grading.number import find_number, has_number, is_expression, is_numeric, number_is_right
from conftuner_trl.grading.quantities import plain, quantities
from conftuner_trl.grading.yesno import find_yes_no, is_yes_or_no, read_yes_no
from conftuner_trl.prompting.final_answer import final_answer
from conftuner_trl.prompting.replies import parse_reply
from conftuner_trl.records import Record, question_key, without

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
        is_labels = is_named or (is_few and is_single and not all(map(is_numeric, classes)))
        return cls(classes, bool(keyed) and is_labels, bool(keyed) and classes <= set(LETTERS))

    def extended(self, records: Sequence[Record]) -> "AnswerKey":
        """The key with more rows of the same data. Classes stay classes, however few of them these rows show."""
        new = AnswerKey.of(records)
        if self.is_labels and (not new.classes or self.classes & new.classes):
            return replace(self, classes=self.classes | new.classes, is_letters=self.is_letters and new.is_letters)
        return new


@dataclass(frozen=True)
class Found:
    """The answers that a reply may be giving, and how to tell whether one of them is right."""

    candidates: Candidates
    is_right: Callable[[str], bool]

    def verdict(self, answer: str | None) -> bool:
        """Whether that answer is right. No answer is wrong."""
        return answer is not None and self.is_right(answer)


# A rule gives what it `Found`, or else the keys to set in the record: a `correct` of None if it can't be graded so.
Rule = Callable[[Record, AnswerKey], Found | Record]


def _match(record: Record, key: AnswerKey) -> Found | Record:
    """Maths and a bare yes or no go to their own rules, since the order of words is nothing to `match`."""
    references = [without_text_commands(reference) for reference in record["references"]]
    if all(map(is_yes_or_no, references)):
        return _yesno(record, key)
    if (box := boxed(record["answer"])) and is_maths(box) and all(len(reference) == 1 for reference in references):
        return {"correct": any(same_maths(box, reference) for reference in references)}
    maths, texts = list(filter(is_expression, references)), [text for text in references if not is_expression(text)]
    is_right = match(without_text_commands(box or final_answer(record["answer"])), texts, record.get("question") or "")
    return _number(record | {"references": maths}, key) if maths and not is_right else {"correct": is_right}


def _number(record: Record, key: AnswerKey) -> Found | Record:
    references = record["references"]
    if not any(map(has_number, references)):
        return {"correct": None}
    has_parts = any(len(quantities(plain(text.rpartition("=")[2]))) > 1 for text in references)
    if has_parts and not any(map(is_expression, references)):  # such as "4 and 9"
        stated = boxed(record["answer"]) or final_answer(record["answer"]).rpartition("\n")[2]
        return {"correct": number_is_right(re.sub(r"\b[a-z] ?=", "", stated), references)}
    is_labelled = parse_reply(record["response"] or "").is_labelled
    found = find_number(record["answer"], _asked(record), is_labelled, any(map(is_expression, references)))
    return Found(found, lambda result: number_is_right(result, references))


def _yesno(record: Record, key: AnswerKey) -> Found | Record:
    if not (accepted := set(map(read_yes_no, record["references"])) - {None}):
        return {"correct": None}
    return Found(find_yes_no(record["answer"], record.get("question") or ""), accepted.__contains__)


def _choice(record: Record, key: AnswerKey) -> Found:
    options = options_of(record) or dict.fromkeys(LETTERS, "")
    accepted = {find_option(reference, options).plain for reference in record["references"]} - {None}
    copies = {label for label in options for right in accepted if options[label] == options[str(right)] != ""}
    return Found(find_option(record["answer"], options), (accepted | copies).__contains__)


def _label(record: Record, key: AnswerKey) -> Found:
    references = record["references"]
    return Found(find_class(record["answer"], {*key.classes, *references}), references.__contains__)


def _json(record: Record, key: AnswerKey) -> Record:
    from conftuner_trl.grading.fields import grade_fields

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


@dataclass(frozen=True)
class RuleGrader:
    """Grades by the rule of that `name`, or by `auto`'s. Without a `key`, each call's records are the whole file."""

    name: str
    key: AnswerKey | None = None

    def __call__(self, records: Sequence[Record], clarify: Clarifier | None = None) -> list[Record]:
        """The keys to set in each record. A reply whose answer is unclear goes to `clarify`, or is left ungraded."""
        key = self.key or AnswerKey.of(records)
        verdicts: list[Record] = []
        unclear: dict[int, Found] = {}
        for i, record in enumerate(records):
            found = RULES[pick_rule(record, key) if self.name == "auto" else self.name](record, key)
            if not isinstance(found, Found):
                verdicts.append(found)
            elif not found.candidates.lead_in:
                answer = found.candidates.plain
                verdicts.append({"correct": found.verdict(answer), "graded_answer": answer})
            elif any(map(found.verdict, found.candidates.answers.values())):
                verdicts.append({"correct": None, "answer_unclear": True})
                unclear[i] = found
            else:  # whichever it gave is wrong
                verdicts.append({"correct": False})
        if clarify and unclear:
            replies = [without(records[i], "references") for i in unclear]
            texts = clarify(replies, [found.candidates for found in unclear.values()])
            for (i, found), text in zip(unclear.items(), texts, strict=True):
                answer = found.candidates.answers[text]
                verdicts[i] |= {"correct": found.verdict(answer), "graded_answer": answer}
        return verdicts


def pick_rule(record: Record, key: AnswerKey) -> str:
    """The name of the rule that `auto` grades the record by."""
    if "expected" in record:
        return "json"
    references, options = record["references"], options_of(record)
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
    return "number" if all(map(is_numeric, references)) else "match"


def options_of(record: Record) -> dict[str, str]:
    """The text of each of the row's options by its label, from its `choices` or from its question."""
    return record.get("choices") or options_in(record.get("question") or "")


def _asked(record: Record) -> str:
    return " ".join(filter(None, [record.get("context"), record.get("question")])).replace("\n", " ")
