"""Read a table from a JSON or JSON Lines file."""

import json
import re
from pathlib import Path
from typing import Any

from conftuner_trl.data.files import MAX_DEPTH, BadRow, FileFormat, Table, column_key
from conftuner_trl.data.text_files import file_text
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.storage import depth, well_formed
from conftuner_trl.wings import log_reader

_TOO_DEEP = f"JSON nested more than {MAX_DEPTH} deep. Flatten it"
_LONGEST_INTEGER = 400


def _as_row(value: Any) -> dict[str, Any]:
    problem = "expected a JSON object with one key per column"
    return value if isinstance(value, dict) else BadRow(json.dumps(value), problem)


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


def read_json(path: Path, form: FileFormat) -> Table:
    """JSON Lines, a list of objects, or an object around one such list. Both suffixes are used for all three."""
    text = file_text(path, form.encoding)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    has_stamps = any('"served_at"' in line or '"labelled_at"' in line for _, line in lines[:3])
    if has_stamps and (served := log_reader("served_log:read_served_log")(path, lines)) is not None:
        return served
    first_lines = [line.strip() for _, line in lines[:2]]  # the first line may be the bad one
    starts_a_list = any(line.startswith("[") or line.endswith("[") for line in first_lines[:1])
    has_whole_rows = len(lines) > 1 and any(re.fullmatch(r"\{.*\}", line) for line in first_lines)
    if not lines or (has_whole_rows and not starts_a_list):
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
