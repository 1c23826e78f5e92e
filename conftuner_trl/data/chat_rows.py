"""Put a row's conversation together from the columns that hold it, and take the reply off its end."""

from collections import Counter
from typing import Any

from conftuner_trl.data.cells import read_references, read_text
from conftuner_trl.data.messages import Chat
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.prompting.json_replies import with_calls
from conftuner_trl.records import Message, shown_question


def join_conversation(record: dict[str, Any], left_out: Counter[str]) -> None:
    """Merge the record's system prompt, history, question and any reply given as messages into its `messages`.

    A plain question stays as it is. `left_out` counts what had to be dropped, under a description for the user.
    """
    system, history = record.pop("system", None), record.pop("history", None)
    asked = record.pop("question") if isinstance(record.get("question"), Chat) else None
    replied = record.pop("response") if isinstance(record.get("response"), Chat) else None
    while replied and [(t["role"], "tool_calls" in t) for t in replied.turns[-2:]] == [("assistant", False)] * 2:
        last = replied.turns.pop()  # one response may have several messages
        replied.turns[-1]["content"] += f"\n\n{last['content']}"
    given = record.pop("messages", None)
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
    systems = [turn["content"] for turn in turns if turn["role"] == "system"]
    if turns and system and system.strip() and not any(system.strip() in text for text in systems):
        turns = _with_system(turns, system)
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


def take_reply(record: dict[str, Any], is_log: bool, left_out: Counter[str]) -> None:
    """Set the record's `question`, and move a last assistant turn out of its `messages`.

    In a log that turn is the model's reply. Otherwise it is the accepted answer, as in a file for fine-tuning.
    """
    messages = record["messages"]
    if messages[-1]["role"] == "assistant":
        last = messages.pop()
        calls = [call["function"] for call in last.get("tool_calls", ())]
        if not is_log and calls:
            record["expected"] = calls if calls[1:] else calls[0]
        elif not is_log:
            record["references"] = read_references(last["content"])
        elif (record.get("response") or "").strip():  # the row's own column of replies wins
            if last["content"].strip() not in record["response"]:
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
