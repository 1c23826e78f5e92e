"""Read a table from a file, keeping every cell as it was written."""

import csv
import datetime
import io
import json
import re
import zipfile
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from conftuner_trl.errors import ConfTunerError

MAX_FILE_BYTES = 2**30
MAX_CELL_CHARACTERS = 1_000_000
_TITLE_ROWS = 30

# Each row comes with its place in the file, for error messages.
Table = list[tuple[str, dict[str, Any]]]
Cells = Iterable[tuple[int, Sequence[Any]]]


def column_key(name: object) -> str:
    """A column name without its letter case, spacing or punctuation."""
    return re.sub(r"[\W_]+", "_", str(name).casefold()).strip("_")


def is_blank(value: Any) -> bool:
    """Whether a cell holds nothing: None, NaN, an empty list or white space."""
    return value is None or value != value or value == [] or (isinstance(value, str) and not value.strip())


def read_table(path: Path, headings: Collection[str]) -> Table:
    """The rows of a file. In a spreadsheet, the header is the first row that holds the most of `headings`."""
    if not path.is_file():
        raise ConfTunerError(f"There is no file {path}. Check the path; relative paths start at {Path.cwd()}.")
    if path.suffix.lower() not in READERS:
        raise ConfTunerError(f"{path}: can't read this kind of file. Save it as one of: {', '.join(READERS)}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ConfTunerError(f"{path} is larger than the limit of 1 GiB. Use a sample of it.")
    table = READERS[path.suffix.lower()](path, headings)
    table = [(f"{path}, {place}", row) for place, row in table]
    if not table:
        raise ConfTunerError(f"{path} has no rows.")
    return table


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfTunerError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from error


def _objects(path: Path, values: Iterable[tuple[str, Any]]) -> Table:
    table = list(values)
    for place, value in table:
        if not isinstance(value, dict):
            raise ConfTunerError(f"{path}, {place}: expected a JSON object with one key per column.")
    return table


def _parse_json(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfTunerError(f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}).") from error


def _read_json(path: Path, headings: Collection[str]) -> Table:
    """JSON Lines, a list of objects, or an object around one such list. Both suffixes are used for all three."""
    text = _text(path)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines or (len(lines) > 1 and re.fullmatch(r"\{.*\}", lines[0][1].strip())):
        return _objects(path, ((f"line {number}", _parse_json(path, line, number)) for number, line in lines))
    document = _parse_json(path, text, 1)
    if isinstance(document, dict) and not any(column_key(key) in headings for key in document):
        lists = [value for value in document.values() if isinstance(value, list)]
        document = lists[0] if len(lists) == 1 else document
    rows = document if isinstance(document, list) else [document]
    return _objects(path, ((f"row {number}", row) for number, row in enumerate(rows, 1)))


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
    table = []
    for number, cells in rows[top + 1 :]:
        if not all(map(is_blank, cells[width:])):
            raise ConfTunerError(
                f"{path}, row {number}: more cells than the header has names. "
                "Put quotes around text that holds the separator, or name the column."
            )
        if len(cells) == 1 < width:
            raise ConfTunerError(
                f"{path}, row {number}: one cell, where the header has {width}. Complete or delete it."
            )
        if cells != rows[top][1]:  # a header repeated where files were joined
            named = {name: cells[i] if i < len(cells) else None for i, name in enumerate(header) if name}
            table.append((f"row {number}", named))
    return table


def _read_delimited(path: Path, headings: Collection[str]) -> Table:
    text = _text(path)
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    opening = text[:100_000].split("\n")
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    delimiter = max(delimiters, key=lambda d: _best_score(csv.reader(opening, delimiter=d), headings))
    rows: list[list[str]] = []
    try:
        rows.extend(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise ConfTunerError(
            f"{path}, row {len(rows) + 1}: {error}. Close every quoted cell, and double the quotes inside one."
        ) from error
    return _under_header(path, enumerate(rows, 1), headings)


def _shown(path: Path, cell: Any) -> Any:
    """A cell's value, as the spreadsheet shows it where its format carries meaning."""
    value = cell.value
    if cell.data_type == "e":
        raise ConfTunerError(f"{path}, cell {cell.coordinate}: holds the spreadsheet error {value}. Correct it.")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date()
    if type(value) in (int, float):
        if "%" in cell.number_format:
            return f"{value * 100:.10g}%"
        if re.fullmatch("00+", cell.number_format):
            return f"{value:0{len(cell.number_format)}.0f}"
    return value


def _read_xlsx(path: Path, headings: Collection[str]) -> Table:
    import openpyxl

    try:
        sheets = openpyxl.load_workbook(path, data_only=True).worksheets
    except (zipfile.BadZipFile, KeyError) as error:
        raise ConfTunerError(f"{path} is not an xlsx workbook ({error}). Save it again.") from error
    scores = [_best_score(sheet.values, headings) if sheet.sheet_state == "visible" else 0 for sheet in sheets]
    best = [sheet for sheet, score in zip(sheets, scores, strict=True) if score == max(scores)]
    if len(best) > 1 and max(scores):
        names = " and ".join(repr(sheet.title) for sheet in best)
        raise ConfTunerError(f"{path}: sheets {names} could each be the data. Save the one you want on its own.")
    return _under_header(path, enumerate(([_shown(path, c) for c in row] for row in best[0].rows), 1), headings)


def _read_parquet(path: Path, headings: Collection[str]) -> Table:
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowInvalid as error:
        raise ConfTunerError(f"{path} is not a whole Parquet file. Export it again.") from error
    return [(f"row {number}", row) for number, row in enumerate(rows, 1)]


READERS: dict[str, Callable[[Path, Collection[str]], Table]] = {
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".parquet": _read_parquet,
    ".xlsx": _read_xlsx,
}
