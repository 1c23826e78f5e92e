"""Reach into a row's nested values by a path, such as `feedback_stats.user_score.avg` or `choices[0].message`."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from conftuner_trl.data.cells import unpacked
from conftuner_trl.data.files import column_key, is_blank
from conftuner_trl.errors import ConfTunerError

MISSING: Any = object()
_FLATTENED = re.compile(
    r"((?:.*?\.)??(?:llm\.(?:(?:in|out)put_messages|tools)|message\.(?:contents|tool_calls)))\.(\d+)\.(.+)"
)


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


def texts_in(value: Any, path: str) -> Iterator[tuple[str, str]]:
    """Each text inside the value, with its path. A list's items share the list's."""
    value = opened(value)
    if isinstance(value, str):
        yield path, value
    for key, item in value.items() if isinstance(value, dict) else ():
        yield from texts_in(item, f"{path}.{key}")
    for item in value if isinstance(value, list) else ():
        yield from texts_in(item, path)


def unflattened(row: dict[str, Any]) -> dict[str, Any]:
    """The row with a span's lists put together: `llm.input_messages.0.message.role` is in `llm.input_messages`."""
    lists: dict[str, dict[int, dict[str, Any]]] = {}
    others = {}
    for key, value in row.items():
        if not (found := _FLATTENED.fullmatch(str(key))):
            others[key] = value
        elif not is_blank(value):
            lists.setdefault(found[1], {}).setdefault(int(found[2]), {})[found[3]] = value
    if isinstance(nested := others.get("llm"), dict):  # as Phoenix exports a span
        lists_of_llm = {
            f"llm.{key}": nested[key] for key in ("input_messages", "output_messages", "tools") if key in nested
        }
        others |= lists_of_llm
    if len(others) == len(row) and not lists:
        return row
    return others | {name: [unflattened(items[i]) for i in sorted(items)] for name, items in lists.items()}
