"""Find the tool calls in a reply, for a model that writes them as JSON."""

import json
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress

from conftuner_trl.models.engines import Json
from conftuner_trl.prompting.json_replies import call_arguments
from conftuner_trl.prompting.replies import after_thinking

# What a template puts before its first call: a tag such as <tool_call>, a code fence, or the start of a list.
_OPENING = re.compile(r"(?:<[^<>\s]{1,40}>|\[[A-Z_]{1,40}\]|```(?:json)?|\[|\s){1,12}\Z")


def split_tool_calls(text: str, tools: Sequence[Json]) -> tuple[str | None, list[Json]]:
    """The text before the first call to one of the `tools`, and those calls in OpenAI's form."""
    offered = [function.get("name") for tool in tools if isinstance(function := tool.get("function", tool), dict)]
    calls: list[Json] = []
    content, parsed_to = text, len(text) - len(after_thinking(text))
    for start in (found.start() for found in re.finditer(r'\{\s*"', text)):
        with suppress(ValueError, RecursionError):
            if start < parsed_to:
                continue
            value, parsed_to = json.JSONDecoder().raw_decode(text, start)
            if (arguments := call_arguments(value)) is not None and value["name"] in offered:
                content = content if calls else _OPENING.sub("", text[:start])
                function = {"name": value["name"], "arguments": json.dumps(arguments, ensure_ascii=False)}
                calls.append({"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function})
    return (content or None if calls else text), calls
