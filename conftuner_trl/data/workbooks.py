"""Read an xlsx workbook's cells as the spreadsheet shows them."""

import datetime
import re
import zipfile
from bisect import bisect
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

from conftuner_trl.errors import ConfTunerError

# The cells of each row that has any, by the row's number.
Sheet = dict[int, list[Any]]
# A spreadsheet stores a date as its count of days. These are 1906 and 2099; a smaller number may be a year.
_SERIALS, _FIVE_DIGITS = (2200, 73050), 10_000
_DATE = re.compile(r"\d{4}-\d\d-\d\d(?: [\d:]+)?|\d\d?[./]\d\d?[./]\d{4}")
_OF_A_DATE = re.compile(r"\bdate\b|^when (?:is|was|were|did|does|will)\b", re.I)


@dataclass(frozen=True)
class Unreadable:
    """A cell whose value can't be known. That matters only if its column is used."""

    shown: str
    problem: str

    def __str__(self) -> str:
        return self.shown


@dataclass(frozen=True)
class _Serial:
    """A number with no format, which is what remains of a `date` whose format was lost."""

    number: float
    date: str
    coordinate: str


def read_sheets(path: Path) -> dict[str, Sheet]:
    """Each visible sheet, by its name. Cells merged down a column all have the value.

    Pass the rows under its header through `restore_dates`.
    """
    import openpyxl

    try:
        with path.open("rb") as file:
            values, formulas = (openpyxl.load_workbook(file, read_only=True, data_only=only) for only in (True, False))
            visible = [sheet for sheet in values.worksheets if sheet.sheet_state == "visible"]
            return {sheet.title: _filled_rows(sheet, formulas[sheet.title]) for sheet in visible}
    except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError) as error:
        raise ConfTunerError(f"{path} is not an xlsx workbook ({error}). Save it again.") from error


def _filled_rows(sheet: Any, formulas: Any) -> Sheet:
    """Only the cells that the file stores are visited: one stray cell can make a sheet a million rows long."""
    from openpyxl.utils import range_boundaries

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


def restore_dates(rows: list[dict[str, Any]]) -> None:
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
    from openpyxl.utils.datetime import from_excel
    from openpyxl.utils.escape import unescape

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
