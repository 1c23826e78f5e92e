"""Read a table from a file, keeping every cell as it was written."""

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from conftuner_trl.data.workbooks import Sheet, read_sheets, restore_dates
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.storage import depth, well_formed
from conftuner_trl.wings import log_reader

MAX_FILE_BYTES = 2**30
MAX_CELL_CHARACTERS = 1_000_000
MAX_DEPTH = 100
_TOO_DEEP = f"JSON nested more than {MAX_DEPTH} deep. Flatten it"
_TITLE_ROWS = 30
_LONGEST_INTEGER = 400
# A sheet with at most this many rows is an example, beside one that has ten times as many.
_EXAMPLE_ROWS = 3
# Text that a spreadsheet would run, apart from a signed number. Apostrophes that guard such text count too.
FORMULA = re.compile(r"'*(?![-+][\d.,]+%?$)[\t\r ]*[=+@-]")

CONTINUED = re.compile(r"(.*) \(continued \d+\)", re.S)

# Each row comes with its place in the file, for error messages.
Table = list[tuple[str, dict[str, Any]]]
Cells = Iterable[tuple[int, Sequence[Any]]]


SKIP_HINT = "To go on without such rows, add --skip_bad_rows."


class BadRow(dict[str, Any]):
    """Stands for a row that could not be parsed. It holds the row's text as `unread`."""

    def __init__(self, unread: str, reason: str) -> None:
        super().__init__(unread=unread)
        self.reason = reason


@dataclass(frozen=True)
class FileFormat:
    """How to parse a file: the `headings` that mark its header row, its `encoding`, and its `sheet`.

    If it `keeps_bad_rows`, one that can't be parsed is given as a `BadRow`. Otherwise it is an error.
    """

    headings: Collection[str]
    encoding: str | None = None
    sheet: str | None = None
    keeps_bad_rows: bool = False


@lru_cache(maxsize=4096)
def column_key(name: object) -> str:
    """A column name without its letter case, spacing or punctuation."""
    return re.sub(r"[\W_]+", "_", str(name).casefold()).strip("_")


def is_blank(value: Any) -> bool:
    """Whether a cell holds nothing: None, NaN, an empty list or white space."""
    return value is None or value != value or value == [] or (isinstance(value, str) and not value.strip())


def read_table(path: Path, form: FileFormat) -> Table:
    """The rows of a file. In a spreadsheet, the header is the first row that holds the most headings."""
    if not path.is_file():
        raise ConfTunerError(f"There is no file {path}. Check the path; relative paths start at {Path.cwd()}.")
    if path.suffix.lower() not in READERS:
        raise ConfTunerError(f"{path}: can't read this kind of file. Save it as one of: {', '.join(READERS)}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ConfTunerError(f"{path} is larger than the limit of 1 GiB. Use a sample of it.")
    table = READERS[path.suffix.lower()](path, form)
    table = [(f"{path}, {place}", row) for place, row in table]
    for place, row in table:
        if isinstance(row, BadRow) and not form.keeps_bad_rows:
            raise ConfTunerError(f"{place}: {row.reason}. {SKIP_HINT}")
    if not table:
        raise ConfTunerError(f"{path} has no rows.")
    return table


def with_strings_decoded(table: Table) -> Table:
    """The table with each column decoded whose every cell is a JSON string, with its quotes and escapes."""

    def decoded(cell: Any) -> str | None:
        with suppress(ValueError):
            return well_formed(json.loads(cell)) if isinstance(cell, str) and cell[0] == cell[-1] == '"' else None
        return None

    quoted: dict[str, bool] = {}
    for _, row in table:
        for name, cell in row.items():
            if quoted.get(name, True) and not is_blank(cell):
                quoted[name] = decoded(cell) is not None or bool(name in quoted and str(cell)[0] in "[{")
    names = [name for name in quoted if quoted[name]]
    texts = ({name: decoded(row[name]) for name in names if not is_blank(row.get(name))} for _, row in table)
    return [
        (place, row | {name: text for name, text in found.items() if text is not None} if found else row)
        for (place, row), found in zip(table, texts, strict=True)
    ]


def _text(path: Path, encoding: str | None) -> str:
    try:
        return path.read_text(encoding=encoding or "utf-8").removeprefix("\ufeff")
    except LookupError as error:
        raise ConfTunerError(f"Unknown encoding {encoding!r}. Give one such as utf-8, cp1252 or utf-16.") from error
    except UnicodeError as error:
        line = getattr(error, "object", b"").count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise ConfTunerError(
            f"{path}, line {line}: not {encoding or 'UTF-8'} text. Name its encoding with --encoding: Excel saves CSV "
            "as cp1252 in western Europe and the Americas, and Unicode text as utf-16."
        ) from error


def _as_row(value: Any) -> dict[str, Any]:
    return (
        value
        if isinstance(value, dict)
        else BadRow(json.dumps(value), "expected a JSON object with one key per column")
    )


def _parse_json(text: str) -> Any:
    """Raises a `JSONDecodeError`, or a `RecursionError` if it is nested too deeply."""
    value = json.loads(text, parse_int=lambda digits: int(digits) if len(digits) <= _LONGEST_INTEGER else digits)
    if text.count("[") + text.count("{") > MAX_DEPTH and depth(value) > MAX_DEPTH:
        raise RecursionError
    return well_formed(value) if re.search(r"\\u[dD]", text) else value  # a log may have cut an emoji in half


def parse_line(line: str) -> dict[str, Any]:
    """The row on one line of JSON Lines, or a `BadRow`."""
    try:
        return _as_row(_parse_json(line))
    except json.JSONDecodeError as error:
        return BadRow(line, f"not valid JSON ({error.msg})")
    except RecursionError:
        return BadRow(line, _TOO_DEEP)


def _read_json(path: Path, form: FileFormat) -> Table:
    """JSON Lines, a list of objects, or an object around one such list. Both suffixes are used for all three."""
    text = _text(path, form.encoding)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    has_stamps = any('"served_at"' in line or '"labelled_at"' in line for _, line in lines[:3])
    if has_stamps and (served := log_reader("served_log:read_served_log")(path, lines)) is not None:
        return served
    openings = [line.strip() for _, line in lines[:2]]  # the first line may be the bad one
    if not lines or (
        len(lines) > 1
        and any(re.fullmatch(r"\{.*\}", line) for line in openings)
        and openings[0][0] != "["
        and not openings[0].endswith("[")
    ):
        return [(f"line {number}", parse_line(line)) for number, line in lines]
    try:
        document = _parse_json(text)
    except json.JSONDecodeError as error:
        raise ConfTunerError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from error
    except RecursionError as error:
        raise ConfTunerError(f"{path}, line 1: {_TOO_DEEP}.") from error
    if isinstance(document, dict) and not any(column_key(key) in form.headings for key in document):
        lists = [value for value in document.values() if isinstance(value, list)]
        document = lists[0] if len(lists) == 1 else document
    rows = document if isinstance(document, list) else [document]
    return [(f"row {number}", _as_row(row)) for number, row in enumerate(rows, 1)]


def _header_score(cells: Sequence[Any], headings: Collection[str]) -> int:
    return len({column_key(cell) for cell in cells if not is_blank(cell)}.intersection(headings))


def _best_score(rows: Iterable[Sequence[Any]], headings: Collection[str]) -> int:
    return max((_header_score(cells, headings) for cells in islice(rows, _TITLE_ROWS)), default=0)


def _under_header(path: Path, numbered: Cells, headings: Collection[str]) -> Table:
    rows = [(number, cells) for number, cells in numbered if not all(map(is_blank, cells))]
    if not rows:
        return []
    top = max(range(min(len(rows), _TITLE_ROWS)), key=lambda i: _header_score(rows[i][1], headings))
    header = ["" if is_blank(cell) else str(cell).strip() for cell in rows[top][1]]
    for name in filter(None, header):
        if header.count(name) > 1:
            raise ConfTunerError(f"{path}, row {rows[top][0]}: two columns are named {name!r}. Rename one.")
    width = max(i for i, name in enumerate(header, 1) if name)
    table: Table = []
    for number, cells in rows[top + 1 :]:
        if not all(map(is_blank, cells[width:])):
            reason = "more cells than the header has names. Put quotes around text that holds the separator"
            table.append((f"row {number}", BadRow(json.dumps(cells, default=str), reason)))
        elif len(cells) == 1 < width:
            reason = f"one cell, where the header has {width}. Complete or delete it"
            table.append((f"row {number}", BadRow(str(cells[0]), reason)))
        elif cells != rows[top][1]:  # a header repeated where files were joined
            named = {name: cells[i] if i < len(cells) else None for i, name in enumerate(header) if name}
            table += [] if all(map(is_blank, named.values())) else [(f"row {number}", named)]
    return table


def _read_delimited(path: Path, form: FileFormat) -> Table:
    text = _text(path, form.encoding)
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    opening = text[:100_000].split("\n")
    delimiters = ",;\t|" if path.suffix.lower() == ".csv" else "\t,;|"
    delimiter = max(delimiters, key=lambda d: _best_score(csv.reader(opening, delimiter=d), form.headings))
    # Many programs write tab-separated text without quoting, so that each line is a row and a quote is just a quote.
    lines = [line.split("\t") for line in text.split("\n")] if delimiter == "\t" else []
    filled = [cells for cells in lines if cells != [""]]
    could_be_unquoted = len(set(map(len, filled))) == 1
    rows: list[list[str]] = []
    try:
        rows.extend(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        if not could_be_unquoted:
            raise ConfTunerError(
                f"{path}, row {len(rows) + 1}: {error}. Close every quoted cell, and double the quotes inside one."
            ) from error
        rows = []
    if could_be_unquoted and [len(cells) for cells in rows if cells] != list(map(len, filled)):
        rows = lines
    unguarded = ([cell.removeprefix("'") if FORMULA.match(cell) else cell for cell in cells] for cells in rows)
    return _under_header(path, enumerate(unguarded, 1), form.headings)


def _read_xlsx(path: Path, form: FileFormat) -> Table:
    sheets = read_sheets(path)
    name = form.sheet or _data_sheet(path, sheets, form.headings)
    if name not in sheets:
        raise ConfTunerError(f"{path} has no sheet {name!r}. Its sheets are: {', '.join(sheets)}.")
    rows = sheets[name]
    # Cells beside the table, under no heading, are notes.
    header = max(islice(rows.values(), _TITLE_ROWS), key=lambda cells: _header_score(cells, form.headings), default=[])
    width = max((i for i, cell in enumerate(header, 1) if not is_blank(cell)), default=0)
    table = _under_header(path, ((n, (cells + [None] * width)[:width]) for n, cells in rows.items()), form.headings)
    restore_dates([row for _, row in table])
    for _, row in table:  # text that is too long for a cell goes on in the next columns
        for column in list(row):
            if (found := CONTINUED.fullmatch(column)) and found[1] in row and (rest := row.pop(column)):
                row[found[1]] = f"{row[found[1]]}{rest}"
    return [(f"sheet {name!r}, {place}", row) for place, row in table] if form.sheet else table


def _data_sheet(path: Path, sheets: dict[str, Sheet], headings: Collection[str]) -> str:
    """The sheet with the most known headings, unless that one is only an example."""
    scores = {name: _best_score(rows.values(), headings) for name, rows in sheets.items()}
    sizes = {name: sum(not all(map(is_blank, cells)) for cells in rows.values()) - 1 for name, rows in sheets.items()}
    tables = [name for name in sheets if scores[name] >= min(2, max(scores.values()))]
    largest = max(sizes[name] for name in tables)
    tables = [name for name in tables if sizes[name] > _EXAMPLE_ROWS or largest < 10 * sizes[name]] or tables
    best = max(tables, key=scores.__getitem__)
    rivals = [name for name in tables if scores[name] == scores[best] or sizes[name] > sizes[best]]
    if len(rivals) > 1 and scores[best]:
        names = " and ".join(map(repr, rivals))
        raise ConfTunerError(f"{path}: sheets {names} could each be the data. Name one with --sheet.")
    return best


def _read_parquet(path: Path, form: FileFormat) -> Table:
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowInvalid as error:
        raise ConfTunerError(f"{path} is not a whole Parquet file. Export it again.") from error
    return [(f"row {number}", from_arrow(row)) for number, row in enumerate(rows, 1)]


def from_arrow(row: dict[str, Any]) -> dict[str, Any]:
    """The row without the nulls inside its cells. Arrow gives every object each key that any in its column has."""

    def without_nulls(value: Any) -> Any:
        if isinstance(value, dict):
            return {
                key: without_nulls(item)
                for key, item in value.items()
                if item is not None or (key == "content" and "role" in value)
            }
        return list(map(without_nulls, value)) if isinstance(value, list) else value

    return {name: without_nulls(cell) for name, cell in row.items()}


READERS: dict[str, Callable[[Path, FileFormat], Table]] = {
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".txt": _read_delimited,
    ".parquet": _read_parquet,
    ".xlsx": _read_xlsx,
}
