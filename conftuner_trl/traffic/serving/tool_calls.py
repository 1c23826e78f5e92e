"""Find the tool calls in a reply, for a model that writes them as JSON."""

import json
import re
import uuid
from collections.abc import Sequence

from conftuner_trl.prompting.json_replies import calls_in, json_values
from conftuner_trl.prompting.thoughts import after_thinking
from conftuner_trl.traffic.serving.dialects import Json

# What a template puts before its first call: a tag such as <tool_call>, a code fence, or the start of a list.
_OPENING = re.compile(r"(?:<[^<>\s]{1,40}>|\[[A-Z_]{1,40}\]|```(?:json)?|\[|\s){1,12}\Z")


def split_tool_calls(text: str, tools: Sequence[Json]) -> tuple[str | None, list[Json]]:
    """The text before the first call to one of the `tools`, and those calls in OpenAI's form."""
    offered = [function.get("name") for tool in tools if isinstance(function := tool.get("function", tool), dict)]
    start = len(text) - len(after_thinking(text))
    made = [call for found in json_values(text) if found.start >= start for call in calls_in(found)]
    made = [call for call in made if call.name in offered]
    calls = [
        {
            "id": f"call_{uuid.uuid4().hex[:24]}",
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(call.arguments.value, ensure_ascii=False)},
        }
        for call in made
    ]
    return (_OPENING.sub("", text[: made[0].start]) or None if made else text), calls
