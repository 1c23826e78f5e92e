"""Reach into a row's nested values by a path, such as `feedback_stats.user_score.avg` or `choices[0].message`."""

import re
from collections.abc import Mapping
from typing import Any

from conftuner_trl.data.cells import opened
from conftuner_trl.data.files import BadRow, Table, column_key
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.wings import log_reader

MISSING: Any = object()


def at_path(value: Any, path: str) -> Any:
    """What lies at the path, or `MISSING`. A step that is no index, in a list, is taken in each of its items."""
    if not path:
        return value
    value = opened(value)
    # A key may have dots of its own, as in a flattened export, so the longest one is tried first.
    ends = [len(path), *(found.start() for found in reversed(list(re.finditer(r"[.\[]", path))) if found.start())]
    if isinstance(value, Mapping):
        for key, rest in ((path[:end], path[end:].removeprefix(".")) for end in ends):
            spelled = [key] if key in value else [name for name in value if _loosely(name) == _loosely(key)]
            if spelled and (found := at_path(value[spelled[0]], rest)) is not MISSING:
                return found
    elif isinstance(value, list):
        if step := re.match(r"\[?(-?\d+)(?:]\.?|\.|$)", path):
            index = int(step[1])
            return at_path(value[index], path[step.end() :]) if -len(value) <= index < len(value) else MISSING
        return [found for item in value if (found := at_path(item, path)) is not MISSING] or MISSING
    return MISSING


def _loosely(name: object) -> list[str]:
    return list(map(column_key, str(name).split(".")))


def has_path(table: Table, path: str) -> bool:
    """Whether any row has that column, or something at that path."""
    return any(at_path(row, path) is not MISSING for _, row in table)


def meets(row: Mapping[str, Any], condition: str) -> bool:
    """Whether the row meets the condition `COLUMN=VALUE`, where the value `*` is any."""
    path, _, wanted = condition.partition("=")
    return wanted == "*" or str(at_path(row, path)).strip().casefold() == wanted.casefold()


def selected(table: Table, condition: str, source: str) -> list[bool]:
    """For each row, whether it meets the condition `COLUMN=VALUE`. A row that could not be parsed might."""
    kept = [isinstance(row, BadRow) or meets(row, condition) for _, row in table]
    if "=" not in condition or not any(kept):
        raise ConfTunerError(f"No row of {source} has {condition}. Write the condition as COLUMN=VALUE.")
    return kept


def widened(table: Table, paths: list[str], envelopes: list[str]) -> Table:
    """The table with a column for each of the `paths`, and for each key of the objects in the columns `envelopes`."""
    rows = []
    for place, row in table:
        added = {path: found for path in paths if (found := at_path(row, path)) is not MISSING}
        for name in envelopes:
            inside = opened(row.get(name))
            if isinstance(inside, dict) and (own := log_reader("chat_forms:columns_in")(name, inside)) is not None:
                added, row = added | own, {key: item for key, item in row.items() if key != name}
        rows.append((place, row | added if added else row))
    return rows
