"""A record's conversation in the forms that chat templates and OpenAI's API take."""

import json
from typing import Any

from conftuner_trl.data.cells import read_text
from conftuner_trl.prompting.json_replies import turn_with_calls
from conftuner_trl.prompting.prompts import OwnPrompt, Prompt
from conftuner_trl.records import Message, Record


def read_messages(value: Any) -> list[Message]:
    """The turns, each with a `role`, its `content` as text, and any tool calls. Empty for an empty cell."""
    from conftuner_trl.data.messages import read_conversation

    return read_conversation(value).turns


def trimmed(record: Record) -> Record:
    """The record with the white space around each turn's text removed, as it is around a plain question."""
    if not record.get("messages"):
        return record
    return record | {"messages": [turn | {"content": read_text(turn["content"])} for turn in record["messages"]]}


def whole_conversation(record: Record, prompt: Prompt | None = None) -> list[Message]:
    """All that the answering model was shown, and then any reply, in the form that chat templates take."""
    turns, reply, calls = (prompt or OwnPrompt()).messages(record), record.get("response"), record.get("tool_calls")
    if reply is not None:
        turns.append(turn_with_calls(reply, calls) if calls else {"role": "assistant", "content": reply})
    return list(turns)


def as_sent(turn: Message) -> Message:
    """A turn in OpenAI's form, where a call's arguments are JSON text."""
    calls = [
        {"id": "call", **call, "function": call["function"] | {"arguments": _as_text(call["function"]["arguments"])}}
        for call in turn.get("tool_calls", ())
    ]
    return turn | ({"tool_calls": calls} if calls else {})


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
