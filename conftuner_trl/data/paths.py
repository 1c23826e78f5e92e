"""Reach into a row's nested values by a path, such as `feedback_stats.user_score.avg` or `choices[0].message`."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from conftuner_trl.data.cells import unpacked
from conftuner_trl.data.files import column_key
from conftuner_trl.errors import ConfTunerError

MISSING: Any = object()


def opened(value: Any) -> Any:
    """The list or object that a cell holds as text, or else the cell."""
    with suppress(ConfTunerError):
        return unpacked(value)
    return value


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
            return (
                at_path(value[int(step[1])], path[step.end() :])
                if -len(value) <= int(step[1]) < len(value)
                else MISSING
            )
        return [found for item in value if (found := at_path(item, path)) is not MISSING] or MISSING
    return MISSING


def _loosely(name: object) -> list[str]:
    return list(map(column_key, str(name).split(".")))
