"""Turn the rows of a table into records."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, cast

from conftuner_trl.data import cells
from conftuner_trl.data.choices import read_choices, resolve_answers
from conftuner_trl.data.columns import USUAL_NAMES, Columns, Found, find_columns
from conftuner_trl.data.conversations import read_messages, read_tools, take_reply
from conftuner_trl.data.files import MAX_DEPTH, Table, column_key, is_blank, read_table
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.prompting.prompts import PLACEHOLDER
from conftuner_trl.prompting.replies import parse_reply
from conftuner_trl.records import Record
from conftuner_trl.storage import depth, well_formed

# Other columns pass through, renamed if they would be taken for a key that the stages use.
_RESERVED = {*USUAL_NAMES, "expected", "tool_calls", "prompt_ids", "answer_ids"}


def read_records(path: str | Path, required: Collection[str], columns: Columns | None = None) -> list[Record]:
    """The records in a file, which must have a column for each key in `required`."""
    columns = columns or Columns()
    return to_records(read_table(Path(path), columns.file_format()), str(path), required, columns)


def to_records(
    table: Table, source: str, required: Collection[str], columns: Columns, is_log: bool = False
) -> list[Record]:
    """One record per row. Columns without a meaning here pass through.

    `is_log` says that a last assistant turn is the model's reply, even in a file with nothing to grade it by.
    """
    table = [(place, _checked(place, row)) for place, row in table]
    found = find_columns(table, source, required, columns)
    is_log = (
        is_log
        or "response" in required
        or bool({"references", "expected", "correct", "wrong_spans"}.intersection(found))
    )
    # A column of classes keeps its name too, which tells `auto` what they are.
    used = {
        name
        for key, names in found.items()
        for name in names
        if key not in ("id", "row_group") and column_key(name) != "label"
    }
    records = []
    for number, (place, row) in enumerate(table):
        record = {"id": number} | _read_cells(row, found, place, columns.answer_separator)
        try:
            _combine(record, is_log)
            if columns.user_template and not record.get("messages"):
                _add_template_columns(record, row, columns.user_template)
            _check_filled(record, required)
        except ConfTunerError as error:
            raise ConfTunerError(f"{place}: {error}.") from error
        records.append(record | _passed_through(row, used, record))
    places = [place for place, _ in table]
    resolve_answers(records, places, columns.answer_format)
    if "confidence" in found:
        _to_probabilities(records, places)
    return cast(list[Record], records)


def _checked(place: str, row: dict[str, Any]) -> dict[str, Any]:
    """A row that can be written out and read again, wherever it came from."""
    if depth(row) > MAX_DEPTH:
        raise ConfTunerError(f"{place}: nested more than {MAX_DEPTH} deep. Flatten it.")
    return well_formed(row)


def _read_cells(row: dict[str, Any], found: Found, place: str, separator: str | None) -> dict[str, Any]:
    readers: dict[str, Callable[[Any], Any]] = {
        "id": lambda value: value,
        "messages": read_messages,
        "tools": read_tools,
        "choices": lambda value: {} if is_blank(value) else read_choices(value),
        "references": lambda value: cells.read_references(value, separator),
        "expected": cells.read_expected,
        "context": cells.read_context,
        "response": cells.read_response,
        "correct": cells.read_grade,
        "wrong_spans": cells.read_spans,
        "confidence": cells.read_confidence,
    }
    values = {}
    for key, spellings in found.items():
        name = next((name for name in spellings if name in row), spellings[0])
        try:
            values[key] = readers.get(key, cells.read_text)(row.get(name))
        except ConfTunerError as error:
            raise ConfTunerError(f"{place}, column {name!r}: {error}.") from error
    return values


def _combine(record: dict[str, Any], is_log: bool) -> None:
    """Make one value of what the file spreads over several columns or turns."""
    if options := {letter: record.pop(letter) for letter in list(record) if len(letter) == 1}:
        record["choices"] = {letter: text for letter, text in options.items() if text}
    if "instruction" in record:
        record["question"] = "\n\n".join(filter(None, [record.pop("instruction"), record["question"]]))
    if record.get("row_group") == "":
        del record["row_group"]
    if record.get("expected", {}) is None:
        del record["expected"]
    # An empty cell is a row not yet answered, unless someone has graded that reply. An empty last turn is a reply.
    if "response" in record and is_blank(record["response"]):
        record["response"] = (record["response"] or "") if record.get("correct") is not None else None
    if record.get("messages"):
        take_reply(record, is_log)
    if spans := record.get("wrong_spans"):
        if max(end for _, end in spans) > len(record.get("response") or ""):
            raise ConfTunerError(f"wrong_spans reach past the reply's {len(record.get('response') or '')} characters")
        if record.get("correct"):
            raise ConfTunerError("the reply is labelled right, and has wrong_spans. Correct one of them")
    if spans is not None and record.get("correct") is None and (spans or "correct" not in record):
        record["correct"] = not spans


def _add_template_columns(record: dict[str, Any], row: dict[str, Any], template: str) -> None:
    """Keep the cells that the template names under their own names. Without a question, they stand for one."""
    names = re.findall(PLACEHOLDER, template)
    if missing := [name for name in names if name not in {*row, *record, "choices"}]:
        raise ConfTunerError(f"user_template has {{{missing[0]}}}, and the row has no such column")
    shown = [name for name in names if name in row and name != "choices"]
    record["columns"] = {name: cells.read_context(row[name]) for name in shown}
    record["question"] = record.get("question") or "\n".join(record["columns"].values())


def _check_filled(record: dict[str, Any], required: Collection[str]) -> None:
    if "question" in required and is_blank(record.get("question")):
        raise ConfTunerError("the question is empty. Fill it in, or delete the row")
    if "references" in required and is_blank(record.get("references")) and "expected" not in record:
        raise ConfTunerError("the accepted answer is empty. Fill it in, or delete the row")


def _passed_through(row: dict[str, Any], used: set[str], record: dict[str, Any]) -> dict[str, Any]:
    others = {name: value for name, value in row.items() if name not in used and name not in record}
    # `answer` will be taken from the reply. A file that we wrote has that already; a user's own column is kept.
    is_own = "answer" in others and str(others["answer"] or "") != parse_reply(record.get("response") or "").answer
    reserved = _RESERVED | {"answer"} if is_own else set(_RESERVED)
    if not (isinstance(fields := others.get("fields"), dict) and all(isinstance(f, dict) for f in fields.values())):
        reserved.add("fields")
    for name in ("response_ids", "token_logprobs"):  # a spreadsheet has made text of them
        if not (isinstance(values := others.get(name), list) and all(type(v) in (int, float) for v in values)):
            reserved |= {name} if values is not None else set()
    return {f"input_{name}" if name in reserved else name: value for name, value in others.items()}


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
