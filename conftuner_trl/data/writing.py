"""Write rows in the format that a file's suffix names. Text stays text in a spreadsheet."""

import csv
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from conftuner_trl.data.cells import as_json
from conftuner_trl.data.columns import Columns
from conftuner_trl.data.delimited import FORMULA
from conftuner_trl.data.files import MAX_CELL_CHARACTERS
from conftuner_trl.data.reading import Reading
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.outputs import writing
from conftuner_trl.storage import replacing, well_formed, write_json, write_records

Rows = Sequence[Mapping[str, Any]]
_SPREADSHEETS = (".csv", ".tsv", ".xlsx")
_LONGEST_XLSX_CELL = 32_767
# A piece fits a cell even if each of its characters is escaped.
_PIECE = re.compile(rf".{{1,{_LONGEST_XLSX_CELL // 7}}}", re.S)
_LARGEST_EXACT_NUMBER = 10**15

logger = logging.getLogger(__name__)


def check_suffix(path: str | Path) -> None:
    """Refuse the suffix of a format that can't be written. Any unknown suffix gets JSON Lines."""
    if Path(path).suffix.lower() in (".xls", ".ods", ".parquet"):
        raise ConfTunerError(f"Can't write {path} in that format. Use .jsonl, .json, .csv, .tsv or .xlsx.")


def check_can_be_read_back(path: str | Path, rows: Rows) -> None:
    """Refuse to write a spreadsheet with a cell that is too long for our reader. A conversation is a single cell."""
    for row in rows if Path(path).suffix.lower() in _SPREADSHEETS else ():
        if any(len(str(cell)) >= MAX_CELL_CHARACTERS for cell in _flat(row).values()):
            raise ConfTunerError(
                f"Row {row.get('id')} would have a cell of over {MAX_CELL_CHARACTERS:,} characters, and {path} could "
                "not be read again. Write a .jsonl file."
            )


def write_table(path: str | Path, rows: Rows) -> None:
    """Write the rows. In a spreadsheet, nested values become JSON, and a reply's `fields` get columns of their own."""
    suffix = Path(path).suffix.lower()
    if suffix not in _SPREADSHEETS:
        return write_json(path, rows) if suffix == ".json" else write_records(path, rows)
    flat = [well_formed(_flat(row)) for row in rows]
    flat = list(map(_in_pieces, flat)) if suffix == ".xlsx" else flat
    names = list(dict.fromkeys(name for row in flat for name in row))
    grid: list[list[Any]] = [names, *([row.get(name) for name in names] for row in flat)]
    with replacing(path) as scratch:
        _write_xlsx(scratch, grid) if suffix == ".xlsx" else _write_delimited(scratch, grid, suffix)


def _flat(row: Mapping[str, Any]) -> dict[str, Any]:
    flat = dict(row)
    if isinstance(fields := row.get("fields"), dict) and all(isinstance(part, dict) for part in fields.values()):
        del flat["fields"]
        flat |= {f"fields.{name}.{key}": value for name, part in fields.items() for key, value in part.items()}
    return {name: _cell(value) for name, value in flat.items()}


def _in_pieces(row: dict[str, Any]) -> dict[str, Any]:
    """Text that is too long for an xlsx cell goes on in further columns, which our reader joins again."""
    cells: dict[str, Any] = {}
    for name, value in row.items():
        is_long = isinstance(value, str) and len(_escaped(value).encode("utf-16-le")) > 2 * _LONGEST_XLSX_CELL
        first, *rest = _PIECE.findall(value) if is_long else [value]
        cells |= {name: first} | {f"{name} (continued {number})": piece for number, piece in enumerate(rest, 1)}
    return cells


def _escaped(text: str) -> str:
    """A sheet spells a control character as _x0007_, so text that looks like that is escaped too."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)", lambda c: f"_x{ord(c[0]):04X}_", text)


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return as_json(value)
    is_exact = isinstance(value, float) or (isinstance(value, int) and abs(value) < _LARGEST_EXACT_NUMBER)
    return value if value is None or is_exact else str(value)


def _write_delimited(path: Path, grid: list[list[Any]], suffix: str) -> None:
    # Excel needs the byte-order mark to read UTF-8. An apostrophe keeps it from running a cell; our reader drops it.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter="\t" if suffix == ".tsv" else ",").writerows(
            [f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell for cell in row] for row in grid
        )


def _write_xlsx(path: Path, grid: list[list[Any]]) -> None:
    import openpyxl

    book = openpyxl.Workbook()
    for number, row in enumerate(grid, 1):
        for column, value in enumerate(row, 1):
            cell = book.active.cell(number, column)
            if not isinstance(value, str):
                cell.value = value
                continue
            cell.value, cell.data_type = _escaped(value), "s"
    book.save(path)


def inputs_of(file: str, columns: Columns) -> list[str]:
    """The file, and the file of `--labels` if there is one."""
    return [file, *filter(None, [columns.labels])]


def outputs_of(output: str, columns: Columns) -> list[Path]:
    """The output file, and with `--skip_bad_rows` the file for the skipped rows."""
    return [Path(output), *([Path(f"{output}.skipped.jsonl")] * columns.skip_bad_rows)]


def write_rows(command: str, output: str, rows: list[Any], reading: Reading) -> None:
    """Write a command's rows, and beside them any that were skipped."""
    paths = outputs_of(output, reading.columns)
    paths = paths if reading.skipped() or paths[-1].exists() else paths[:1]  # an earlier list must not go stale
    with writing(command, paths, inputs_of(reading.source, reading.columns)):
        write_table(output, rows)
        for path in paths[1:]:
            write_records(path, reading.skipped())
            logger.warning(f"{len(reading.skipped())} skipped rows are in {path}, each with its reason.")
