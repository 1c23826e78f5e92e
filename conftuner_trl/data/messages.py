"""Read messages and tools in OpenAI's chat form. Any other form is passed to `traffic/logs/`."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from conftuner_trl.data.cells import opened, read_context, read_text, read_verbatim, unpacked
from conftuner_trl.data.files import is_blank
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.prompting.json_replies import json_object
from conftuner_trl.records import Message
from conftuner_trl.wings import log_reader

# Each vendor's name for a speaker, with the role that chat templates use. Only `_OPENAI_ROLES` are read here.
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),  # chat templates know OpenAI's `developer` by its older name
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "gpt", "model", "bot", "chatgpt", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_OPENAI_ROLES = ("system", "developer", "user", "assistant", "tool")
_TURN_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "weight"}
# Every vendor's message, request or response has one of these keys, or a `type` beside one of the second set.
_MARKS = {
    *"role from kwargs message.role parts object choices candidates generations promptFeedback".split(),
    *"status_code error finish_reason generation_info done".split(),
}
_BESIDE_A_TYPE = {"content", "text", "refusal", "data", "id", "call_id", "summary", "signature"}


@dataclass
class Chat:
    """The conversation in one cell.

    Attributes:
        turns: each with a `role`, its `content` as text, and any tool calls with their arguments as a mapping.
        tools: the definitions of the tools that a request offers.
        instructions: the system prompts that a response repeats from its request.
        is_cut_off: whether a response says that the token limit ended it.
        left_out: counts of what was dropped from `turns`, such as hidden reasoning.
    """

    turns: list[Message] = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)
    instructions: list[str] = field(default_factory=list)
    is_cut_off: bool = False
    left_out: Counter[str] = field(default_factory=Counter)


def openai_turns(value: Any) -> list[Message] | None:
    """The turns of one OpenAI message or a list of them. None if the value has anything else."""
    messages = value if isinstance(value, list) else [value]
    return list(map(_turn, messages)) if messages and all(map(_is_openai_message, messages)) else None


def _is_openai_message(message: Any) -> bool:
    if not isinstance(message, dict) or message.get("role") not in _OPENAI_ROLES:
        return False
    content, calls = message.get("content") or "", message.get("tool_calls") or []
    is_text = isinstance(message.get("content"), str | None) or (
        isinstance(content, list) and all(_is_typed(part, "text", str) for part in content)
    )
    return (
        is_text
        and bool({"content", "tool_calls"}.intersection(message))
        and all(key in _TURN_KEYS or item in (None, []) for key, item in message.items())
        and isinstance(calls, list)
        and all(_is_typed(call, "function", dict) and _is_function(call["function"]) for call in calls)
    )


def _is_typed(item: Any, kind: str, holds: type) -> bool:
    """Whether it is OpenAI's `{"type": kind, kind: ...}`, and no more."""
    has_keys = isinstance(item, dict) and set(item) - {"id", "index"} == {"type", kind}
    return has_keys and item["type"] == kind and isinstance(item[kind], holds)


def _is_function(function: dict[str, Any]) -> bool:
    return set(function) <= {"name", "arguments"} and isinstance(function.get("name"), str) and bool(function["name"])


def _turn(message: Message) -> Message:
    role, content = ROLES[message["role"]], message.get("content")
    texts = [part["text"] for part in content] if isinstance(content, list) else [content]
    turn = {"role": role, "content": ("" if role == "assistant" else "\n").join(read_verbatim(t) or "" for t in texts)}
    if role == "tool":
        return turn | {key: message[key] for key in ("tool_call_id", "name") if message.get(key)}
    calls = [
        tool_call(call.get("id"), call["function"]["name"], call["function"].get("arguments"))
        for call in message.get("tool_calls") or ()
    ]
    return turn | ({"tool_calls": calls} if calls else {})


def tool_call(call_id: Any, name: str, arguments: Any) -> dict[str, Any]:
    """A call as chat templates take it: in OpenAI's form, but with its arguments as a mapping and not as JSON text."""
    parsed = json_object(arguments) if isinstance(arguments, str) else None
    function = {"name": name, "arguments": (arguments if parsed is None else parsed) or {}}
    return ({"id": call_id} if call_id else {}) | {"type": "function", "function": function}


def may_be_chat(value: Any) -> bool:
    """False if the value is surely text or ordinary JSON, so that `traffic/logs/` need not be imported to tell."""
    if isinstance(value, str):  # messages that were encoded twice, or cut short
        return value.startswith(('"[{', '"{')) or bool(re.match(r'[\s\[{]+(?:"messages":[\s\[{]+)?"role"', value))
    if isinstance(value, list):
        return (len(value) == 2 and str(value[0]) in ROLES) or any(map(may_be_chat, value))
    if not isinstance(value, dict) or _is_typed(value, "function", dict):
        return False
    is_marked = _MARKS.intersection(value) or ("type" in value and _BESIDE_A_TYPE.intersection(value))
    return bool(is_marked) or any(map(may_be_chat, value.values()))


def is_chat(value: Any) -> bool:
    """Whether the value is a conversation or a reply in any known form."""
    messages = value if isinstance(value, list) and value else [value]
    return all(map(_is_openai_message, messages)) or (may_be_chat(value) and log_reader("chat_forms:is_chat")(value))


def read_system(value: Any) -> str:
    """The system prompt in a column of its own."""
    if isinstance(unpacked(value), list | dict):
        return log_reader("chat_forms:read_system")(value)
    return value if isinstance(value, str) else read_context(value)


def read_tools(value: Any) -> list[dict[str, Any]]:
    """The definitions of the tools that the model may call, in the form of OpenAI's chat completions."""
    tools = [] if is_blank(value) else unpacked(value)
    tools = tools["tools"] if isinstance(tools, dict) and "tools" in tools else tools
    tools = list(map(unpacked, tools)) if isinstance(tools, list) else tools
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ConfTunerError("expected a list of tools, each a JSON object")
    return [
        definition
        for tool in tools
        for definition in ([tool] if _is_typed(tool, "function", dict) else log_reader("message_parts:read_tool")(tool))
    ]


def read_conversation(value: Any) -> Chat:
    """A cell that must hold messages, or nothing."""
    value = unpacked(value)
    is_listed = isinstance(value, list) and all(isinstance(turn, dict | list) for turn in value)
    if value and not (is_listed or isinstance(value, dict)):
        if isinstance(value, str | float) and not read_text(value):
            return Chat()
        raise ConfTunerError("expected a list of messages, each with a role and a content")
    if is_blank(value):
        return Chat()
    return Chat(turns) if (turns := openai_turns(value)) else log_reader("chat_forms:to_chat")(value)


def chat_in(cell: Any, role: str) -> Chat | None:
    """The conversation in a cell of questions or replies. None if it holds text, or JSON that is not messages.

    Content that names no speaker is given to `role`.
    """
    if turns := openai_turns(inside := opened(cell)):
        return Chat(turns)
    is_unclear = may_be_chat(inside) or (role == "user" and isinstance(inside, list))
    return log_reader("chat_forms:chat_in")(cell, role) if is_unclear else None
