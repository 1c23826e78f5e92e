"""Find what each column of a table means, and turn its rows into records."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from conftuner_trl.data import cells
from conftuner_trl.data.files import Table, column_key, is_blank, read_table
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.records import Record

# For each key of a record, the column names that usually hold it, best first.
USUAL_NAMES = {
    "id": "id question_id qid",
    "question": "question questions prompt query problem input q",
    "messages": "messages conversation",
    "references": "references reference reference_answer correct_answers correct_answer accepted_answers "
    "expected_answer expected gold_answer gold ground_truth answers answer target solution a",
    "context": "context contexts passage passages",
    "response": "response model_response model_answer model_output prediction completion",
    "correct": "correct is_correct correctness grade label",
    "confidence": "confidence conf probability",
}
# Other columns pass through, renamed if they would be taken for a key that the stages use.
_RESERVED = {*USUAL_NAMES, "prompt_ids", "answer_ids"}
_OPTION = {key: f"{key}_column" for key in USUAL_NAMES} | {"references": "answer_column"}


@dataclass
class Columns:
    """Column names, for those that aren't among the usual ones."""

    question_column: str | None = field(default=None, metadata={"help": "The column of questions."})
    answer_column: str | None = field(default=None, metadata={"help": "The column of accepted answers."})
    answer_separator: str | None = field(default=None, metadata={"help": "What separates answers within one cell."})
    context_column: str | None = field(default=None, metadata={"help": "Text shown before the question."})
    response_column: str | None = field(default=None, metadata={"help": "The replies, in a log already answered."})
    correct_column: str | None = field(default=None, metadata={"help": "The grades, in a log already graded."})
    confidence_column: str | None = field(default=None, metadata={"help": "The confidences, in a log that has them."})

    def named(self) -> dict[str, str]:
        """The columns that the user has named, by the record's key."""
        return {key: name for key, option in _OPTION.items() if (name := getattr(self, option, None))}

    def headings(self) -> set[str]:
        """Every name by which a header row can be recognised."""
        return {*" ".join(USUAL_NAMES.values()).split(), *map(column_key, self.named().values())}


def read_records(path: str | Path, required: Collection[str], columns: Columns | None = None) -> list[Record]:
    """The records in a file, which must have a column for each key in `required`."""
    columns = columns or Columns()
    return to_records(read_table(Path(path), columns.headings()), str(path), required, columns)


def to_records(table: Table, source: str, required: Collection[str], columns: Columns) -> list[Record]:
    """One record per row. Columns without a meaning here pass through."""
    names = list(dict.fromkeys(name for _, row in table for name in row))
    found = _find(names, table, source, required, columns)
    readers: dict[str, Callable[[Any], Any]] = {
        "id": lambda value: value,
        "question": cells.read_text,
        "messages": cells.read_messages,
        "references": lambda value: cells.read_references(value, columns.answer_separator),
        "context": cells.read_context,
        "response": lambda value: value if value is None or isinstance(value, str) else cells.read_text(value),
        "correct": cells.read_grade,
        "confidence": cells.read_confidence,
    }
    used = {name for key, spellings in found.items() for name in spellings if key != "id"}
    records = []
    for number, (place, row) in enumerate(table):
        record: dict[str, Any] = {"id": number}
        for key, spellings in found.items():
            name = next((name for name in spellings if name in row), spellings[0])
            try:
                record[key] = readers[key](row.get(name))
            except ConfTunerError as error:
                raise ConfTunerError(f"{place}, column {name!r}: {error}.") from error
        if record.get("messages"):
            _unfold_conversation(record, place, answered="references" in found or "correct" in found)
        for key in {"question", "references"}.intersection(required):
            if is_blank(record.get(key)):
                what = "question" if key == "question" else "accepted answer"
                raise ConfTunerError(f"{place}: the {what} is empty. Fill it in, or delete the row.")
        others = {name: value for name, value in row.items() if name not in used and name not in record}
        records.append(record | {f"input_{k}" if k in _RESERVED else k: value for k, value in others.items()})
    if "confidence" in found:
        _to_probabilities(records, [place for place, _ in table])
    return cast(list[Record], records)


def _find(
    names: Sequence[str], table: Table, source: str, required: Collection[str], columns: Columns
) -> dict[str, list[str]]:
    """For each key of a record, the spellings of the column that holds it."""
    free: dict[str, list[str]] = {}
    for name in names:
        free.setdefault(column_key(name), []).append(name)
    listing = f"Its columns are: {', '.join(map(str, names))[:300]}."
    found = {}
    for key, name in columns.named().items():
        if column_key(name) not in free:
            raise ConfTunerError(f"{source} has no column {name!r}, which {_OPTION[key]} names. {listing}")
        found[key] = [name] if name in names else free[column_key(name)]
    for name in columns.named().values():
        free.pop(column_key(name), None)
    # In a log with no column of replies, "answer" is what the model said.
    replies = {"response"}.intersection(found) or set(USUAL_NAMES["response"].split()).intersection(free)
    log = "response" in required or "correct" in found or {"correct", "is_correct"}.intersection(free)
    if "answer" in free and log and not replies:
        found["response"] = free.pop("answer")
    for key, usual in USUAL_NAMES.items():
        candidates = [name for name in usual.split() if name in free]
        if key == "correct" and "correct" not in required:  # elsewhere "label" and "grade" often mean other things
            candidates = [name for name in candidates if name not in ("label", "grade")]
        if key not in found and candidates:
            found[key] = free.pop(candidates[0])
    for spellings in found.values():
        if len(spellings) > 1 and any(all(name in row for name in spellings) for _, row in table):
            raise ConfTunerError(f"{source} has columns {spellings}, which mean the same. Rename one.")
    for key in required:
        if key not in found and not ("messages" in found and key in ("question", "references", "response")):
            raise ConfTunerError(f"{source} has no {key} column. {listing} Name it with --{_OPTION[key]}.")
    return found


def _unfold_conversation(record: dict[str, Any], place: str, answered: bool) -> None:
    """A last assistant turn is the model's reply if the row has a reference or a grade, else the reference."""
    if record["messages"][-1]["role"] == "assistant":
        last = record["messages"].pop()["content"]
        record.setdefault(*(("response", last) if answered else ("references", cells.read_references(last))))
    if not record["messages"] or record["messages"][-1]["role"] != "user":
        raise ConfTunerError(f"{place}: the messages must end with the user's question, or with a reply to it.")
    record["question"] = record["messages"][-1]["content"]


def _to_probabilities(records: list[dict[str, Any]], places: list[str]) -> None:
    """Bare numbers are all probabilities or all percentages. A column that leaves it open is refused."""
    stated = [(record["confidence"], place) for record, place in zip(records, places, strict=True)]
    bare = [(value[0], place) for value, place in stated if value and not value[1]]
    top, place = max(bare, default=(0, ""))
    if 1 < top <= 10 or (top > 1 and any(0 < number < 1 for number, _ in bare)):
        raise ConfTunerError(
            f"{place}: the confidence {top:g} leaves the column's scale unclear. "
            "Write every confidence from 0 to 1, or with a % sign."
        )
    for record in records:
        if record["confidence"]:
            number, percent = record["confidence"]
            record["confidence"] = round(number / 100, 12) if percent or top > 1 else number
