"""The objects that a tracing tool wraps around a call's arguments or its result, whose keys count as columns."""

from typing import Any

from conftuner_trl.data.column_finding import OUTPUT_KEYS
from conftuner_trl.data.files import column_key
from conftuner_trl.traffic.logs.chat_forms import is_chat
from conftuner_trl.traffic.logs.flattened import unflattened


def columns_in(name: str, inside: dict[str, Any]) -> dict[str, Any] | None:
    """The keys of the object in the column `name`, as `name.key`. None if it is no envelope, but a message or data."""
    if column_key(name) == "outputs":
        is_envelope = not is_chat(inside) and bool(set(OUTPUT_KEYS).intersection(inside))
    elif column_key(name) == "attributes":  # a span's
        is_envelope = any(str(key).startswith(("llm", "gen_ai")) for key in inside)
    else:
        is_envelope = not is_chat(inside) or "messages" in inside or "input" in inside
    return {f"{name}.{key}": item for key, item in unflattened(inside).items()} if is_envelope else None
