"""Read a conversation in OpenAI's form, and take the reply off its end."""

from typing import Any

from conftuner_trl.data.cells import read_references, read_text, read_verbatim, unpacked
from conftuner_trl.data.files import is_blank
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.prompting.json_replies import json_object, with_calls
from conftuner_trl.records import Message, Record


def read_messages(value: Any) -> list[Message]:
    """The turns, each with a `role`, its `content` as text, and any tool calls. Empty for an empty cell."""
    value = unpacked(value)
    if is_blank(value):
        return []
    if not isinstance(value, list) or not all(
        isinstance(turn, dict) and "role" in turn and {"content", "tool_calls"}.intersection(turn) for turn in value
    ):
        raise ConfTunerError("expected a list of messages, each with a role and a content")
    return list(map(_read_turn, value))


def _read_turn(turn: dict[str, Any]) -> Message:
    role, content = str(turn["role"]).lower(), turn.get("content")
    parts = map(_read_part, content if isinstance(content, list) else [content])
    # Chat templates know OpenAI's `developer` by its older name.
    message: Message = {"role": "system" if role == "developer" else role, "content": "\n".join(parts)}
    if calls := turn.get("tool_calls"):
        message["tool_calls"] = [_read_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message | {key: turn[key] for key in ("tool_call_id", "name") if role == "tool" and turn.get(key)}


def _read_part(part: Any) -> str:
    if isinstance(part, dict) and not isinstance(part := part.get("text", part.get("refusal", part)), str):
        kind = part.get("type", "unknown") if isinstance(part, dict) else "unknown"
        raise ConfTunerError(f"a message has a part of type {kind!r:.40}, and only text can be read. Remove it")
    return read_verbatim(part) or ""


def _read_call(call: Any) -> dict[str, Any]:
    """OpenAI gives the arguments as JSON text, and chat templates take them as a mapping."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ConfTunerError("a tool call needs a function with a name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str) and (parsed := json_object(arguments)) is not None:
        arguments = parsed
    identity = {"id": call["id"]} if "id" in call else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def read_tools(value: Any) -> list[dict[str, Any]]:
    """The definitions of the tools that the model may call."""
    value = [] if is_blank(value) else unpacked(value)
    if not isinstance(value, list) or not all(isinstance(tool, dict) for tool in value):
        raise ConfTunerError("expected a list of tools, each a JSON object")
    return value


def take_reply(record: dict[str, Any], is_log: bool) -> None:
    """Set the record's `question`, and move a last assistant turn out of its `messages`.

    In a log that turn is the model's reply. Otherwise it is the accepted answer, as in a file for fine-tuning.
    """
    messages = record["messages"]
    if messages[-1]["role"] == "assistant":
        last = messages.pop()
        calls = [call["function"] for call in last.get("tool_calls", ())]
        if not is_log:
            record |= {"expected": calls[0]} if calls else {"references": read_references(last["content"])}
        elif not is_blank(record.get("response")):
            pass  # the row's own column of replies wins
        elif calls:
            record |= {"response": with_calls(last["content"], last["tool_calls"]), "tool_calls": last["tool_calls"]}
        else:
            record["response"] = last["content"]
    asked = [turn["content"] for turn in messages if turn["role"] == "user"]
    if not asked:
        raise ConfTunerError("the conversation has no user turn")
    if messages[-1]["role"] not in ("user", "tool"):
        raise ConfTunerError("the messages must end with the user's question, or with one reply to it")
    record["question"] = read_text(asked[-1])


def trimmed(record: Record) -> Record:
    """The record with the white space around each turn removed, as it is for a question in a cell."""
    if not record.get("messages"):
        return record
    return record | {"messages": [turn | {"content": read_text(turn["content"])} for turn in record["messages"]]}
