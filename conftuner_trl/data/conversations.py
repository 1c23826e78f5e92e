"""A record's conversation: put together from the columns that hold it, with the reply taken off its end."""

import json
from collections import Counter
from typing import Any

from conftuner_trl.data.cells import read_references, read_response, read_text, unpacked
from conftuner_trl.data.files import is_blank
from conftuner_trl.data.messages import Chat, may_be_chat, openai_turns
from conftuner_trl.data.paths import opened
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.prompting.json_replies import turn_with_calls, with_calls
from conftuner_trl.prompting.prompts import OwnPrompt
from conftuner_trl.records import Message, Record, shown_question
from conftuner_trl.wings import log_reader


def read_conversation(value: Any) -> Chat:
    """A cell that must hold messages, or nothing."""
    value = unpacked(value)
    if value and (
        not isinstance(value, list | dict)
        or not all(isinstance(turn, dict | list) for turn in value if isinstance(value, list))
    ):
        if isinstance(value, str | float) and not read_text(value):
            return Chat()
        raise ConfTunerError("expected a list of messages, each with a role and a content")
    if is_blank(value):
        return Chat()
    return Chat(turns) if (turns := openai_turns(value)) else log_reader("chat_forms:to_chat")(value)


def read_messages(value: Any) -> list[Message]:
    """The turns, each with a `role`, its `content` as text, and any tool calls. Empty for an empty cell."""
    return read_conversation(value).turns


def read_prompt(value: Any) -> Chat | str:
    """A question, or the conversation that stands in its place."""
    return _chat_in(value, "user") or read_text(value)


def read_reply(value: Any) -> Chat | str | None:
    """A reply's text, or the messages or the API's response that hold it."""
    if not (chat := _chat_in(value, "assistant")):
        return read_response(value)
    while [(turn["role"], "tool_calls" in turn) for turn in chat.turns[-2:]] == [("assistant", False)] * 2:
        last = chat.turns.pop()  # one response may have several messages
        chat.turns[-1]["content"] += f"\n\n{last['content']}"
    return chat


def _chat_in(value: Any, role: str) -> Chat | None:
    """None for a cell that holds text, or JSON of its own. Content that names no speaker is `role`'s."""
    if turns := openai_turns(inside := opened(value)):
        return Chat(turns)
    is_unclear = may_be_chat(inside) or (role == "user" and isinstance(inside, list))
    return log_reader("chat_forms:chat_in")(value, role) if is_unclear else None


def join_conversation(record: dict[str, Any], left_out: Counter[str]) -> None:
    """Merge the record's system prompt, history, question and any reply given as messages into its `messages`.

    A question that has none of the others stays as it is. `left_out` counts what could not be kept, by its kind.
    """
    system, history = record.pop("system", None), record.pop("history", None)
    asked = record.pop("question") if isinstance(record.get("question"), Chat) else None
    replied = record.pop("response") if isinstance(record.get("response"), Chat) else None
    given = record.pop("messages") if "messages" in record else None
    chats = [chat for chat in (history, given if given and given.turns else asked) if chat]
    turns = [turn for chat in chats for turn in chat.turns]
    if replied and not system and not any(turn["role"] == "system" for turn in turns):
        system = "\n\n".join(replied.instructions)
    question = shown_question(record)
    is_asked = any(turn["role"] == "user" for chat in (given, asked) if chat for turn in chat.turns)
    if question.strip() and not is_asked and (turns or system or replied):
        turns.append({"role": "user", "content": question})
    elif question.strip() and turns and not any(record["question"] in turn["content"] for turn in turns):
        left_out["a question that differs from the messages' own"] += 1
    if (
        system
        and system.strip()
        and not any(system.strip() in turn["content"] for turn in turns if turn["role"] == "system")
    ):
        turns = _with_system(turns, system) if turns else turns
    if replied and replied.turns:
        # A chain's output may repeat its input, and a log may have the reply in both columns.
        new = replied.turns[len(turns) :] if replied.turns[: len(turns)] == turns else replied.turns
        new = new[new.index(turns[-1]) + 1 :] if turns and turns[-1] in new else new
        if (turns + new)[-1]["role"] != "assistant":
            raise ConfTunerError("the reply's messages don't end with the assistant's")
        turns += new
    elif replied:
        record["response"] = ""
    if turns or given:
        record["messages"] = turns
    for chat in filter(None, [*chats, replied]):
        left_out.update(chat.left_out)
        record |= {"tools": chat.tools} if chat.tools and not record.get("tools") else {}
    if replied and replied.is_cut_off:
        record["hit_token_limit"] = True


def _with_system(turns: list[Message], system: str) -> list[Message]:
    """The turns with `system` at the start of their one system message. Many chat templates take no more."""
    if turns[0]["role"] == "system":
        return [turns[0] | {"content": f"{system}\n\n{turns[0]['content']}"}, *turns[1:]]
    return [{"role": "system", "content": system}, *turns]


def take_reply(record: dict[str, Any], is_log: bool, left_out: Counter[str] | None = None) -> None:
    """Set the record's `question`, and move a last assistant turn out of its `messages`.

    In a log that turn is the model's reply. Otherwise it is the accepted answer, as in a file for fine-tuning.
    """
    messages = record["messages"]
    if messages[-1]["role"] == "assistant":
        last = messages.pop()
        calls = [call["function"] for call in last.get("tool_calls", ())]
        if not is_log:
            record |= (
                {"expected": calls if calls[1:] else calls[0]}
                if calls
                else {"references": read_references(last["content"])}
            )
        elif (record.get("response") or "").strip():  # the row's own column of replies wins
            if left_out is not None and last["content"].strip() not in record["response"]:
                left_out["a last assistant turn that differs from the column of replies"] += 1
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


def whole_conversation(record: Record) -> list[Message]:
    """All that the answering model was shown, and then any reply, in the form that chat templates take."""
    turns, reply, calls = OwnPrompt().messages(record), record.get("response"), record.get("tool_calls")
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
