"""Read a table from CSV or TSV, where title rows may stand above the header. Workbooks find theirs the same way."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from conftuner_trl.data.files import MAX_CELL_CHARACTERS, BadRow, FileFormat, Table, column_key, is_blank
from conftuner_trl.data.text_files import file_text
from conftuner_trl.errors import ConfTunerError

_TITLE_ROWS = 30
# Text that a spreadsheet would run as a formula, with any apostrophes before it. A signed number is no formula.
FORMULA = re.compile(r"'*(?![-+][\d.,]+%?$)[\t\r ]*[=+@-]")


def find_header(rows: Iterable[Sequence[Any]], headings: Collection[str]) -> tuple[int, int]:
    """How many known `headings` the header row has, and its index. It is the first of the top rows with the most."""
    top_rows = islice(rows, _TITLE_ROWS)
    scores = [len({column_key(c) for c in cells if not is_blank(c)}.intersection(headings)) for cells in top_rows]
    return (max(scores), scores.index(max(scores))) if scores else (0, 0)


def under_header(path: Path, numbered: Iterable[tuple[int, Sequence[Any]]], headings: Collection[str]) -> Table:
    """The numbered rows of cells below the header, each as a mapping from its columns' names."""
    rows = [(number, cells) for number, cells in numbered if not all(map(is_blank, cells))]
    if not rows:
        return []
    top = find_header((cells for _, cells in rows), headings)[1]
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


def read_delimited(path: Path, form: FileFormat) -> Table:
    """The rows, split at whichever of comma, semicolon, tab and bar gives the most known headings."""
    text = file_text(path, form.encoding)
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    first_lines = text[:100_000].split("\n")
    delimiters = ",;\t|" if path.suffix.lower() == ".csv" else "\t,;|"
    delimiter = max(delimiters, key=lambda d: find_header(csv.reader(first_lines, delimiter=d), form.headings)[0])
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
    return under_header(path, enumerate(unguarded, 1), form.headings)
