"""Turn the rows of a table into records."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from conftuner_trl.data import cells, files, on_demand
from conftuner_trl.data.cells import ScaleError
from conftuner_trl.data.column_finding import find_columns, with_nested_columns
from conftuner_trl.data.columns import USUAL_NAMES, Columns, Found, has_our_replies, is_our_log
from conftuner_trl.data.files import MAX_DEPTH, SKIP_HINT, BadRow, Table, column_key, is_blank, read_table
from conftuner_trl.data.hidden_answers import answer_reader
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.prompting.prompts import PLACEHOLDER
from conftuner_trl.prompting.replies import parse_reply
from conftuner_trl.records import Record
from conftuner_trl.storage import depth, well_formed
from conftuner_trl.wings import log_reader

# Unused columns are copied to the record. One with such a name becomes `input_NAME`, so that it isn't misread later.
_RESERVED = {*USUAL_NAMES, "expected", "tool_calls", "prompt_ids", "answer_ids"}
_RESERVED -= {"system", "history", "audit", "volunteered"}
_START_OF_JSON = re.compile(r'\s*[\[{]|"[\[{]')
_READERS: dict[str, Callable[[Any], Any]] = {
    "id": lambda value: value,
    "question": lambda value: _chat_in(value, "user") or cells.read_text(value),
    "messages": on_demand("messages:read_conversation"),
    "history": on_demand("messages:read_conversation"),
    "system": on_demand("messages:read_system"),
    "tools": on_demand("messages:read_tools"),
    "choices": on_demand("choices:read_choices"),
    "expected": cells.read_expected,
    "context": cells.read_passages,
    "response": lambda value: _chat_in(value, "assistant") or cells.read_response(value),
    "wrong_spans": lambda value: value,  # they are read once the reply is known
    "audit": cells.read_grade,
    "volunteered": cells.read_grade,
    "confidence": cells.read_confidence,
}


@dataclass
class Reading:
    """The records that were read from a table, with the columns that were used and the rows that were skipped.

    Attributes:
        source: the table's name in messages.
        table: its rows as they were given.
        columns: the flags that it was read with.
        found: the columns that were taken, by the record's key.
        records: one for each good row, by that row's index.
        bad: for each other row, what is wrong with it, and where.
        notes: what else the user should be told.
        bad_labels: the skipped rows of a second file of labels, each as what is wrong with it and the row.
    """

    source: str
    table: Table
    columns: Columns
    found: Found = field(default_factory=dict)
    records: dict[int, Record] = field(default_factory=dict)
    bad: dict[int, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    bad_labels: Table = field(default_factory=list)

    def reject(self, index: int, problem: str) -> None:
        """Set a row aside, or unless bad rows are skipped, stop."""
        if not self.columns.skip_bad_rows:
            raise BadRowError(problem)
        self.records.pop(index, None)
        self.bad[index] = problem

    def keep_only(self, check: Callable[[Record], None]) -> None:
        """Reject each record that `check` raises an error for."""
        for index, record in list(self.records.items()):
            try:
                check(record)
            except ConfTunerError as error:
                self.reject(index, f"{self.table[index][0]}: {error}")

    def without_unratable(self) -> None:
        """Skip the replies that `conftuner serve` logged as `unratable`: unreadable, or too long for the model."""
        for index, record in list(self.records.items()):
            if cells.read_grade(record.get("unratable")):
                self.bad[index] = f"{self.table[index][0]}: {self.records.pop(index).get('rating_failure')}"

    def skips_evidence(self) -> bool:
        """Whether a skipped row or label would have counted towards a confidence threshold's error bound."""
        has_audit = any(record.get("audit") for record in self.records.values())
        rows = (self.table[index][1] for index in self.bad)
        return bool(self.bad_labels) or any(not has_audit or not is_blank(row.get("audit")) for row in rows)

    def skipped(self) -> list[dict[str, Any]]:
        """The rows that were set aside, each with its `skip_reason`."""
        rows = [(problem, self.table[index][1]) for index, problem in sorted(self.bad.items())] + self.bad_labels
        return [row | {"skip_reason": problem} for problem, row in rows]


class BadRowError(ConfTunerError):
    """One row is at fault, and the others could do without it."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.problem} {SKIP_HINT}"


def read_file(path: str | Path, required: Collection[str], columns: Columns, is_log: bool = False) -> Reading:
    """Read a file's table and make a record of each row. The other arguments are those of `read_rows`."""
    return read_rows(read_table(Path(path), columns.file_format()), str(path), required, columns, is_log)


def read_records(path: str | Path, required: Collection[str], columns: Columns | None = None) -> list[Record]:
    """The records in a file, which must have a column for each key in `required`."""
    return list(read_file(path, required, columns or Columns()).records.values())


def to_records(
    table: Table, source: str, required: Collection[str], columns: Columns, is_log: bool = False
) -> list[Record]:
    """The records that `read_rows` makes of a table, as a list."""
    return list(read_rows(table, source, required, columns, is_log).records.values())


def read_rows(
    table: Table,
    source: str,
    required: Collection[str],
    columns: Columns,
    is_log: bool = False,
    needs_labels: bool = True,
) -> Reading:
    """Make a record of each row. Columns that aren't recognised are copied to it.

    Args:
        table: the rows, each with its place in the file.
        source: the table's name in messages.
        required: the keys of a record that the table must have a column for.
        columns: the user's flags for reading it.
        is_log: a last assistant turn is the model's reply, even if the table has nothing to grade it by.
        needs_labels: if False, scores such as 1 to 5 stars are no error unless named as the labels, and aren't read.
    """
    reading, rows, is_strict = Reading(source, table, columns), {}, is_our_log(table)
    is_ours = has_our_replies(table)
    decoded = files.with_strings_decoded(table) if Path(source).suffix and not is_ours else table
    is_wanted = on_demand("paths:selected")(decoded, columns.only_rows, source) if columns.only_rows else None
    for index, (place, row) in enumerate(decoded):
        if isinstance(row, BadRow):
            reading.reject(index, f"{place}: {row.reason}.")
        elif depth(row) > MAX_DEPTH:
            reading.reject(index, f"{place}: nested more than {MAX_DEPTH} deep. Flatten it.")
        elif is_wanted is None or is_wanted[index]:
            rows[index] = place, well_formed(row)
    if others := len(table) - len(rows) - len(reading.bad):
        reading.notes.append(f"{others} rows don't have {columns.only_rows}, and are not read.")
    labels: list[dict[str, Any]] = [{}] * len(rows)
    if columns.labels or columns.join:
        labels, said, reading.bad_labels = log_reader("labels:join_labels")(rows, source, columns)
        reading.notes += said
        columns = replace(columns, correct_column=None, wrong_spans_column=None, label_means=None)
        required, is_log = [key for key in required if key != "correct"], True

    widened = with_nested_columns(list(rows.values()), columns)
    wanted = [*required, "response"] if reading.columns.labels else required
    found = reading.found = find_columns(widened, source, wanted, columns, is_log) if widened else {}
    readers, are_thumbs = dict(_READERS), False
    if "correct" in found or columns.label_means:
        from conftuner_trl.data.answered import grade_reader, is_scale

        may_ignore_scale = reading.columns.labels or not (needs_labels or columns.correct_column)
        if may_ignore_scale and is_scale(widened, found.get("correct", []), columns):
            name = found.pop("correct")[0]
            reading.notes.append(f"{name!r} is on a scale. To read it as labels, add --correct_from.")
        readers["correct"], are_thumbs, said = grade_reader(widened, found.get("correct", []), columns)
        reading.notes += said
    readers["references"] = answer_reader(widened, found, source, required, columns)
    readers |= {"response": cells.read_response} if is_ours and found.get("response") == ["response"] else {}
    readers |= {"question": cells.read_text} if is_strict else {}
    # A sheet has only one way to leave a cell empty. Elsewhere a log's "" is a reply, and null is the lack of one.
    has_nulls = is_log and Path(source).suffix.lower() not in (".csv", ".tsv", ".txt", ".xlsx")
    has_labels = bool({"references", "expected", "correct", "wrong_spans"} & set(found))
    is_log = is_log or is_strict or "response" in required or has_labels
    # A `label` column of accepted answers is copied too. The `auto` grader sees from it that they are classes.
    used = {name for key, names in found.items() if key not in ("id", "row_group") for name in names}
    used -= {name for name in found.get("references", ()) if column_key(name) == "label"}
    left_out: Counter[str] = Counter()
    for index, (place, row), label in zip(rows, widened, labels, strict=True):
        where = place
        try:
            record: dict[str, Any] = {}
            for key, spellings in found.items():
                name = next((name for name in spellings if name in row), spellings[0])
                where = f"{place}, column {name!r}"
                cell = row.get(name)
                turns = cells.opened(cell) if key == "messages" else None
                if isinstance(turns, list) and any(isinstance(turn, dict) and "id" in turn for turn in turns):
                    cell = log_reader("labels:up_to_rated_message")(cell, label | row)
                record[key] = readers.get(key.partition(":")[0], cells.read_text)(cell)
            where, record = place, {"id": index} | record
            if reading.columns.labels:
                log_reader("labels:add_label")(record, label, left_out)
            _combine(record, is_log, has_nulls, left_out)
            if columns.user_template and not record.get("messages"):
                _add_template_columns(record, row, columns.user_template)
            _check_filled(record, required)
        except ScaleError as error:
            raise ScaleError(f"{where}: {error}.") from error
        except ConfTunerError as error:
            reading.reject(index, f"{where}: {error}.")
        else:
            own = {name: cell for name, cell in row.items() if name not in used}
            reading.records[index] = cast(Record, record | _passed_through(own, record))
    reading.notes += (f"Left out of {count} rows: {what}." for what, count in left_out.items() if count)
    if not reading.records:
        raise ConfTunerError(f"No row of {source} can be read. The first: {next(iter(reading.bad.values()))}")
    records: list[Any] = list(reading.records.values())
    places = [table[index][0] for index in reading.records]
    lacks_labels = needs_labels and is_log and not (has_labels or columns.labels or columns.correct_column)
    if lacks_labels or any({"response", "correct", "volunteered"}.intersection(record) for record in records):
        from conftuner_trl.data.answered import check_other_columns, mark_volunteered

        mark_volunteered(records, are_thumbs)
        if "question" in required and not is_ours:
            by_index = dict(zip(rows, widened, strict=True))
            pairs = [(by_index[index][1], record) for index, record in reading.records.items()]
            check_other_columns(pairs, [n for names in found.values() for n in names], source, columns, lacks_labels)
    if columns.answer_format is not None or any(record.get("choices") for record in records):
        on_demand("choices:resolve_answers")(records, places, columns.answer_format)
    if "confidence" in found:
        on_demand("answered:to_probabilities")(records, places)
    return reading


def _chat_in(cell: Any, role: str) -> Any:
    """The `Chat` in a cell that may hold messages in place of text, or None."""
    may_be_json = _START_OF_JSON.match(cell) if isinstance(cell, str) else isinstance(cell, list | dict)
    return on_demand("messages:chat_in")(cell, role) if may_be_json else None


def _combine(record: dict[str, Any], is_log: bool, has_nulls: bool, left_out: Counter[str]) -> None:
    """Make one value of what the file spreads over several columns or turns."""
    if options := {letter: record.pop(letter) for letter in list(record) if len(letter) == 1}:
        record["choices"] = options
    if "instruction" in record and not isinstance(record["question"], str):
        record["system"] = record.pop("instruction")
    if "instruction" in record:
        record["question"] = "\n\n".join(filter(None, [record.pop("instruction"), record["question"]]))
    if record.get("row_group") == "":
        del record["row_group"]
    if record.get("expected", {}) is None:
        del record["expected"]
    is_text = all(isinstance(record.get(key), str | None) for key in ("question", "response"))
    if not is_text or {"system", "history", "messages"}.intersection(record):
        on_demand("chat_rows:join_conversation")(record, left_out)
    if "context" in record:  # a log may have the passages both in the prompt and beside it
        shown = "\n".join(turn["content"] for turn in record.get("messages") or () if turn["role"] != "assistant")
        passages = [text for key in list(record) if key.partition(":")[0] == "context" for text in record.pop(key)]
        record["context"] = "\n\n".join(t for t in passages if not shown or t.partition('\n{"')[0] not in shown)
    # An empty cell is a row not yet answered, unless someone has graded that reply. An empty last turn is a reply.
    if "response" in record and is_blank(record["response"]):
        is_reply = record.get("correct") is not None or (has_nulls and isinstance(record["response"], str))
        record["response"] = (record["response"] or "") if is_reply else None
    if record.get("messages"):
        on_demand("chat_rows:take_reply")(record, is_log, left_out)
    if record.get("wrong_spans") is not None:
        log_reader("spans:add_spans")(record)


def _add_template_columns(record: dict[str, Any], row: dict[str, Any], template: str) -> None:
    """Keep the cells that `user_template` names under `columns`. A row with no question gets them as its own."""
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
        raise ConfTunerError("the accepted answer is empty or hidden. Fill it in, or delete the row")


def _passed_through(row: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    others = {name: value for name, value in row.items() if name not in record}
    # `answer` will be taken from the reply. A file that we wrote has that already; a user's own column is kept.
    is_users = "answer" in others and str(others["answer"] or "") != parse_reply(record.get("response") or "").answer
    reserved = _RESERVED | {"answer"} if is_users else set(_RESERVED)
    # These keep their names only in the form that we write. A spreadsheet, for one, has made text of them.
    if not (isinstance(fields := others.get("fields"), dict) and all(isinstance(f, dict) for f in fields.values())):
        reserved.add("fields")
    parts = others.get("sentences")
    if not (isinstance(parts, list) and all(isinstance(part, dict) and "end" in part for part in parts)):
        reserved.add("sentences")
    for name in ("response_ids", "token_logprobs"):
        values = others.get(name)
        if values is not None and not (isinstance(values, list) and all(type(v) in (int, float) for v in values)):
            reserved.add(name)
    return {f"input_{name}" if name in reserved else name: value for name, value in others.items()}
