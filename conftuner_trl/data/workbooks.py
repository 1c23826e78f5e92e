"""Read an xlsx workbook's cells as the spreadsheet shows them."""

import datetime
import re
import zipfile
from bisect import bisect
from collections.abc import Collection
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

import openpyxl
from openpyxl.utils import range_boundaries
from openpyxl.utils.datetime import from_excel
from openpyxl.utils.escape import unescape

from conftuner_trl.data.delimited import find_header, under_header
from conftuner_trl.data.files import FileFormat, Table, Unreadable, is_blank
from conftuner_trl.errors import ConfTunerError

# The cells of each row that has any, by the row's number.
Sheet = dict[int, list[Any]]
# A spreadsheet stores a date as its count of days. These are 1906 and 2099; a smaller number may be a year.
_SERIALS, _FIVE_DIGITS = (2200, 73050), 10_000
# A sheet with at most this many rows is an example, beside one that has ten times as many.
_EXAMPLE_ROWS = 3
_CONTINUED = re.compile(r"(.*) \(continued \d+\)", re.S)
_DATE = re.compile(r"\d{4}-\d\d-\d\d(?: [\d:]+)?|\d\d?[./]\d\d?[./]\d{4}")
_OF_A_DATE = re.compile(r"\bdate\b|^when (?:is|was|were|did|does|will)\b", re.I)


@dataclass(frozen=True)
class _Serial:
    """A number with no format, which is what remains of a `date` whose format was lost."""

    number: float
    date: str
    coordinate: str


def read_xlsx(path: Path, form: FileFormat) -> Table:
    """The rows of the sheet that the user named, or else of the one that looks like the data."""
    sheets = read_sheets(path)
    name = form.sheet or _data_sheet(path, sheets, form.headings)
    if name not in sheets:
        raise ConfTunerError(f"{path} has no sheet {name!r}. Its sheets are: {', '.join(sheets)}.")
    rows = sheets[name]
    # Cells beside the table, under no heading, are notes.
    header = list(rows.values())[find_header(rows.values(), form.headings)[1]] if rows else []
    width = max((i for i, cell in enumerate(header, 1) if not is_blank(cell)), default=0)
    table = under_header(path, ((n, (cells + [None] * width)[:width]) for n, cells in rows.items()), form.headings)
    _restore_dates([row for _, row in table])
    for _, row in table:  # text that is too long for a cell goes on in the next columns
        for column in list(row):
            if (found := _CONTINUED.fullmatch(column)) and found[1] in row and (rest := row.pop(column)):
                row[found[1]] = f"{row[found[1]]}{rest}"
    return [(f"sheet {name!r}, {place}", row) for place, row in table] if form.sheet else table


def _data_sheet(path: Path, sheets: dict[str, Sheet], headings: Collection[str]) -> str:
    """The sheet with the most known headings, unless that one is only an example."""
    scores = {name: find_header(rows.values(), headings)[0] for name, rows in sheets.items()}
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


def read_sheets(path: Path) -> dict[str, Sheet]:
    """Each visible sheet, by its name. Cells merged down a column all have the value."""
    try:
        with path.open("rb") as file:
            values, formulas = (openpyxl.load_workbook(file, read_only=True, data_only=only) for only in (True, False))
            visible = [sheet for sheet in values.worksheets if sheet.sheet_state == "visible"]
            return {sheet.title: _filled_rows(sheet, formulas[sheet.title]) for sheet in visible}
    except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError) as error:
        raise ConfTunerError(f"{path} is not an xlsx workbook ({error}). Save it again.") from error


def _filled_rows(sheet: Any, formulas: Any) -> Sheet:
    """Only the cells that the file stores are visited: one stray cell can make a sheet a million rows long."""
    sheet.reset_dimensions()
    formulas.reset_dimensions()
    rows: dict[int, dict[int, Any]] = {}
    for cells, written in zip(sheet.rows, formulas.rows, strict=True):
        for cell, as_written in zip(cells, written, strict=True):
            if as_written.value is not None:
                rows.setdefault(cell.row, {})[cell.column] = _shown(cell, as_written)
    with sheet._get_source() as source:  # openpyxl's own list of merged cells makes an object for each cell in them
        merged = [tag.attrib["ref"] for _, tag in iterparse(source) if tag.tag.endswith("}mergeCell")]
    numbers = list(rows)
    for column, top, _, bottom in map(range_boundaries, merged):
        for number in numbers[bisect(numbers, top) : bisect(numbers, bottom)]:
            rows[number][column] = rows.get(top, {}).get(column)
    return {number: [row.get(column) for column in range(1, max(row) + 1)] for number, row in rows.items()}


def _restore_dates(rows: list[dict[str, Any]]) -> None:
    """Settle, in place, whether each number with no format is a number or a date, such as 25404 for 1969-07-20.

    It is a date in a column that otherwise holds dates. It is `Unreadable` if there is only some sign of that.
    """
    for name in rows[0] if rows else ():
        cells = [row[name] for row in rows if row[name] not in (None, "")]
        serials = sum(isinstance(cell, _Serial) for cell in cells)
        dates = sum(isinstance(cell, str) and bool(_DATE.fullmatch(cell)) for cell in cells)
        heading = name.replace("_", " ")
        holds_dates = serials + dates == len(cells) and (dates > serials or _OF_A_DATE.search(heading))
        for row in rows if serials else ():
            if not isinstance(cell := row[name], _Serial):
                continue
            is_asked = any(_OF_A_DATE.search(text) for text in row.values() if isinstance(text, str))
            if holds_dates:
                row[name] = cell.date
            elif cell.number >= _FIVE_DIGITS and (dates or is_asked) and not heading.lower().endswith("id"):
                problem = f"cell {cell.coordinate} holds {cell.number}, which may be the date {cell.date}"
                row[name] = Unreadable(str(cell.number), f"{problem}. Format it as a date, or as a number")
            else:
                row[name] = cell.number


def _shown(cell: Any, as_written: Any) -> Any:
    value, style = cell.value, re.sub(r'\[[^]]*\]|"[^"]*"|\\.', "", cell.number_format.casefold())
    if cell.data_type == "e":
        return Unreadable(value, f"cell {cell.coordinate} holds the spreadsheet error {value}. Correct it")
    # A formula whose result is empty text has a stored value, of type str.
    if value is None and as_written.data_type == "f" and cell.data_type not in ("s", "str"):
        problem = f"cell {cell.coordinate} is a formula with no stored value. Open and save the file in a spreadsheet"
        return Unreadable(str(as_written.value), problem)
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, datetime.datetime):
        return _date(value, style)
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02d}" + f":{seconds:02d}" * bool(seconds)
    if isinstance(value, datetime.time):
        return _time(value)
    if type(value) in (int, float) and style == "general" and _SERIALS[0] <= value <= _SERIALS[1]:
        return _Serial(value, str(_date(from_excel(value, cell.parent.parent.epoch), "ymd")), cell.coordinate)
    return _number(value, style) if type(value) in (int, float) else value


def _date(value: datetime.datetime, style: str) -> str | Unreadable:
    if "y" not in style:
        problem = f"holds the date {value.date()} shown without a year, as when 1/2 is typed. Format the column as text"
        return Unreadable(str(value.date()), problem)
    if "d" not in style:
        return f"{value:%B %Y}" if "m" in style else str(value.year)
    return str(value.date()) if value.time() == datetime.time() else f"{value.date()} {_time(value.time())}"


def _time(value: datetime.time) -> str:
    return value.isoformat("seconds" if value.second else "minutes")


def _number(value: float, style: str) -> str | float:
    if "%" in style:
        return f"{value * 100:.10g}%"
    if re.fullmatch("00+", style):
        return f"{value:0{len(style)}.0f}"
    if under := re.search(r"[?#]/(\?+|\d+)", style):
        return str(Fraction(value).limit_denominator(int(under[1].replace("?", "9"))))
    return value
