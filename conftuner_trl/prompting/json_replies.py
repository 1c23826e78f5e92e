"""Find the JSON or the tool calls in a reply, and the fields in them."""

import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from conftuner_trl.storage import depth, well_formed

_START = re.compile(r"""\{\s*["}]|\[\s*[\[{"\]\dtfn-]""")
_SEPARATORS = re.compile(r"[\s,:]*")
# So that a reply full of braces is not parsed over and over, and that what is found can be written into a log.
_MOST_FAILURES, _MOST_DEPTH = 200, 50
_CALL_KEYS = {"name", "arguments", "parameters", "id", "call_id", "type", "index"}
_decode = json.JSONDecoder(strict=False).raw_decode


@dataclass(frozen=True)
class Parsed:
    """A JSON value, which lies from `start` to `end` in `text`."""

    value: Any
    text: str
    start: int
    end: int

    def children(self) -> dict[str | int, "Parsed"]:
        """An object's values by their keys, or a list's items by their indices."""
        if not isinstance(self.value, dict | list):
            return {}
        if self.text[self.start] not in "{[":  # it was written inside a string, so its parts have that string's place
            items = self.value.items() if isinstance(self.value, dict) else enumerate(self.value)
            return {key: Parsed(item, self.text, self.start, self.end) for key, item in items}
        parts, end = [], self.start + 1
        while (start := _SEPARATORS.match(self.text, end).end()) < self.end - 1:  # type: ignore[union-attr]
            value, end = _decode(self.text, start)
            parts.append(Parsed(well_formed(value), self.text, start, end))
        pairs = zip(parts[::2], parts[1::2], strict=False)
        return {key.value: item for key, item in pairs} if isinstance(self.value, dict) else dict(enumerate(parts))


def json_values(text: str) -> Iterator[Parsed]:
    """Each object and list in the text that is not inside another, whatever prose, fences or tags surround them."""
    end = failures = 0
    while failures < _MOST_FAILURES and (found := _START.search(text, end)):
        try:
            value, end = _decode(text, found.start())
        except json.JSONDecodeError as error:  # a value inside a broken one is not the reply's
            end, failures = max(error.pos, found.start() + 1), failures + 1
        except (ValueError, RecursionError):
            return
        else:
            if depth(value) <= _MOST_DEPTH:
                yield Parsed(well_formed(value), text, found.start(), end)


def json_object(text: str) -> dict[str, Any] | None:
    """The first JSON object in the text."""
    return next((found.value for found in json_values(text) if isinstance(found.value, dict)), None)


def call_arguments(value: Any) -> dict[str, Any] | None:
    """The arguments, if the value is a tool call: a `name` and its `arguments` or `parameters`, and no data besides."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str) or not set(value) <= _CALL_KEYS:
        return None
    arguments = value.get("arguments", value.get("parameters", ...))
    if arguments is None or isinstance(arguments, str):
        return json_object(arguments) if arguments and arguments.strip() else {}
    return arguments if isinstance(arguments, dict) else None


@dataclass(frozen=True)
class Call:
    """A tool call, whose JSON begins at `start`."""

    name: str
    arguments: Parsed
    start: int


def calls_in(found: Parsed) -> list[Call]:
    """The tool calls that a value is: one, bare or as OpenAI wraps it, or a list of nothing else."""
    parts = found.children()
    if isinstance(found.value, list):
        calls = [calls_in(item) for item in parts.values()]
        return [call for (call, *_) in calls] if all(calls) else []
    if "function" in parts and set(parts) <= {"function", *_CALL_KEYS}:
        return [Call(call.name, call.arguments, found.start) for call in calls_in(parts["function"])]
    if (arguments := call_arguments(found.value)) is None:
        return []
    written = parts.get("arguments") or parts["parameters"]
    return [Call(found.value["name"], Parsed(arguments, found.text, written.start, written.end), found.start)]


@dataclass(frozen=True)
class Structure:
    """What a reply gives as data: the arguments of each call to its `tools`, or else one JSON value."""

    values: list[Parsed]
    tools: list[str]

    @classmethod
    def of(cls, text: str, start: int = 0) -> "Structure":
        """All the calls from `start` on. Without any, the last JSON: what comes before is an example or a draft."""
        values = [found for found in json_values(text) if found.start >= start]
        if calls := [call for found in values for call in calls_in(found)]:
            return cls([call.arguments for call in calls], [call.name for call in calls])
        # Prose has lists too, such as a citation's [1], so one without objects must stand on lines of its own.
        objects = [found for found in values if "{" in text[found.start : found.end]]
        return cls((objects or [found for found in values if _stands_alone(found)])[-1:], [])

    def fields(self) -> Iterator[tuple[str, Parsed]]:
        """Each field's path and value, the outermost first: `to`, then `to.city`. A second call's start with `[1]`."""
        waiting = deque((f"[{i}]" if i else "", value) for i, value in enumerate(self.values))
        while waiting:
            path, outer = waiting.popleft()
            for key, inner in outer.children().items():
                waiting.append((field_path(path, key), inner))
                yield waiting[-1]


def field_path(outer: str, key: str | int) -> str:
    """The name of a field or an item inside the one named `outer`."""
    return f"{outer}[{key}]" if isinstance(key, int) else f"{outer}.{key}" if outer else key


def _stands_alone(found: Parsed) -> bool:
    before, after = found.text[: found.start].rpartition("\n")[2], found.text[found.end :].partition("\n")[0]
    return not (before + after).strip()


def with_calls(content: str, tool_calls: Sequence[dict[str, Any]]) -> str:
    """A turn as one text: its content, then each tool call as a line of JSON."""
    lines = [content, *(json.dumps(call["function"], ensure_ascii=False) for call in tool_calls)]
    return "\n".join(filter(None, lines))


def turn_with_calls(text: str, tool_calls: list[dict[str, Any]]) -> dict[str, Any]:
    """The assistant's turn that `with_calls` made this text of."""
    return {"role": "assistant", "content": "\n".join(text.split("\n")[: -len(tool_calls)]), "tool_calls": tool_calls}
