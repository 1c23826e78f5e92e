"""Find the JSON object in a reply, or the arguments of its tool call."""

import json
from collections.abc import Sequence
from itertools import islice
from typing import Any

# So that a reply full of braces is not parsed over and over.
_MOST_STARTS = 20


def json_object(text: str) -> dict[str, Any] | None:
    """The first JSON object in the text, whatever prose, code fence or tags surround it."""
    starts = (i for i, character in enumerate(text) if character == "{")
    parsed_to = 0
    for start in islice(starts, _MOST_STARTS):
        try:
            if start >= parsed_to:  # an object inside a broken one is not the reply's
                return json.JSONDecoder().raw_decode(text, start)[0]
        except json.JSONDecodeError as error:
            parsed_to = error.pos
        except (ValueError, RecursionError):
            break
    return None


def call_arguments(value: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments, if the object is a tool call: a `name`, and its `arguments` or `parameters`."""
    arguments = value.get("arguments", value.get("parameters")) if "name" in value and len(value) <= 3 else None
    return json_object(arguments) if isinstance(arguments, str) else arguments if isinstance(arguments, dict) else None


def reply_fields(text: str) -> dict[str, Any] | None:
    """The fields of a reply: its tool call's arguments, or else its JSON object. None if it has neither."""
    value = json_object(text)
    arguments = call_arguments(value) if value else None
    return value if arguments is None else arguments


def with_calls(content: str, tool_calls: Sequence[dict[str, Any]]) -> str:
    """A turn as one text: its content, then each tool call as a line of JSON."""
    lines = [content, *(json.dumps(call["function"], ensure_ascii=False) for call in tool_calls)]
    return "\n".join(filter(None, lines))


def turn_with_calls(text: str, tool_calls: list[dict[str, Any]]) -> dict[str, Any]:
    """The assistant's turn that `with_calls` made this text of."""
    return {"role": "assistant", "content": "\n".join(text.split("\n")[: -len(tool_calls)]), "tool_calls": tool_calls}
