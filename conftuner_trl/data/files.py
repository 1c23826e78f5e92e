"""Read a table from a file, keeping every cell as it was written."""

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from conftuner_trl.data import on_demand
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.storage import well_formed

MAX_FILE_BYTES = 2**30
MAX_CELL_CHARACTERS = 1_000_000
MAX_DEPTH = 100
SKIP_HINT = "To go on without such rows, add --skip_bad_rows."


# Each row comes with its place in the file, for error messages.
Table = list[tuple[str, dict[str, Any]]]
READERS: dict[str, Callable[[Path, "FileFormat"], Table]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), on_demand("json_files:read_json")),
    **dict.fromkeys((".csv", ".tsv", ".txt"), on_demand("delimited:read_delimited")),
    ".parquet": on_demand("parquet:read_parquet"),
    ".xlsx": on_demand("workbooks:read_xlsx"),
}


class BadRow(dict[str, Any]):
    """Stands for a row that could not be parsed. It holds the row's text as `unread`."""

    def __init__(self, unread: str, reason: str) -> None:
        super().__init__(unread=unread)
        self.reason = reason


@dataclass(frozen=True)
class Unreadable:
    """A cell whose value can't be known. That matters only if its column is used."""

    shown: str
    problem: str

    def __str__(self) -> str:
        return self.shown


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


def filled_cells(table: Table, names: Collection[str]) -> list[Any]:
    """The cells of those columns that aren't blank."""
    return [row[name] for _, row in table for name in names if not is_blank(row.get(name))]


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
    """The table with JSON's quotes and escapes removed from each column whose texts all have them."""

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
