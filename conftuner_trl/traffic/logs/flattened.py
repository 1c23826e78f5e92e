"""Put together the lists that OpenInference flattens into numbered keys."""

import re
from typing import Any

from conftuner_trl.data.files import is_blank

_FLATTENED = re.compile(
    r"((?:.*?\.)??(?:llm\.(?:(?:in|out)put_messages|tools)|message\.(?:contents|tool_calls)))\.(\d+)\.(.+)"
)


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
