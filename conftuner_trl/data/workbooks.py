"""Read an xlsx workbook's cells as the spreadsheet shows them."""

import datetime
import re
import zipfile
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from conftuner_trl.errors import ConfTunerError


@dataclass(frozen=True)
class Unreadable:
    """A cell whose value can't be known. That matters only if its column is used."""

    shown: str
    problem: str

    def __str__(self) -> str:
        return self.shown


def read_sheets(path: Path) -> dict[str, list[list[Any]]]:
    """The rows of each visible sheet, by its name. Cells merged down a column all have the value."""
    import openpyxl

    try:
        values, formulas = (openpyxl.load_workbook(path, data_only=stored) for stored in (True, False))
    except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError) as error:
        raise ConfTunerError(f"{path} is not an xlsx workbook ({error}). Save it again.") from error
    sheets = {}
    for sheet in values.worksheets:
        if sheet.sheet_state == "visible":
            rows = [[_shown(cell, formulas[sheet.title][cell.coordinate]) for cell in row] for row in sheet.rows]
            for merged in sheet.merged_cells.ranges:
                for row in rows[merged.min_row : merged.max_row]:
                    row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
            sheets[sheet.title] = rows
    return sheets


def _shown(cell: Any, as_written: Any) -> Any:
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
