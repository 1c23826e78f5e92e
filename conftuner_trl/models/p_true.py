"""P(True): ask the model whether an answer is right, and read how likely it is to say so."""

from collections.abc import Sequence

from conftuner_trl.models.local import LocalModel
from conftuner_trl.prompting.json_replies import with_calls
from conftuner_trl.records import Message, Record, shown_question

_JUDGE_YOURSELF = "You check answers to questions. Reply with one word: True or False."


def p_true(model: LocalModel, records: Sequence[Record], desc: str | None = None) -> list[float]:
    """How likely the model is to reply True rather than False, when asked whether each answer is right."""
    return model.prefers(list(map(p_true_conversation, records)), "True", "False", desc)


def p_true_conversation(record: Record) -> list[Message]:
    """What the model is asked for `p_true`."""
    turns = record.get("messages") or []
    asking = max((i for i, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    shown = [
        f"{turn['role'].capitalize()}: {with_calls(turn['content'], turn.get('tool_calls', ()))}" for turn in turns
    ]
    lines = [
        *shown[:asking],
        record.get("context"),
        f"Question: {shown_question(record)}",
        *shown[asking + 1 :],
        f"Answer: {record['answer']}",
    ]
    check = "\n".join(filter(None, [*lines, "True or False?"]))
    return [{"role": "system", "content": _JUDGE_YOURSELF}, {"role": "user", "content": check}]
