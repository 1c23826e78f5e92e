"""What a verifier is shown of a conversation: all that may support a reply, and nothing that only repeats it."""

from collections.abc import Sequence

from conftuner_trl.evaluation.overlap import words_of
from conftuner_trl.records import Message
from conftuner_trl.traffic.verifier.conflicts import conflicts
from conftuner_trl.traffic.verifier.numbers import numbers_in
from conftuner_trl.traffic.verifier.sentences import split_sentences
from conftuner_trl.traffic.verifier.source import Source

_LEFT_OUT = "..."
# A user's last paragraph is their own words if it has no more than this many. A longer one is taken to be pasted.
_OWN_WORDS = 30


def as_evidence(messages: Sequence[Message]) -> list[Message]:
    """The conversation without the writer's earlier replies, or a user's guesses that the documents contradict."""
    documents, remarks = [], {}
    for index, turn in enumerate(messages):
        text = "" if turn["role"] == "assistant" else turn["content"]
        last = text.rpartition("\n\n")[2]
        remarks[index] = last if turn["role"] == "user" and len(words_of(last)) <= _OWN_WORDS else ""
        documents.append(text.removesuffix(remarks[index]))
    source, shown = Source("\n".join(documents)), []
    for index, turn in enumerate(messages):
        remark = remarks[index]
        for start, end in reversed(split_sentences(remark)):
            remark = remark[:start] + _LEFT_OUT + remark[end:] if _is_guess(source, remark[start:end]) else remark
        is_reply = turn["role"] == "assistant" and turn["content"]
        shown.append(turn | {"content": _LEFT_OUT if is_reply else documents[index] + remark})
    return shown


def _is_guess(source: Source, sentence: str) -> bool:
    """Whether it puts another name, or another number of the same unit, in the place of the source's."""
    number, name, _ = conflicts(source, sentence)
    units = {unit for _, unit in numbers_in(source.match_of(sentence))}
    return bool(name) or bool(number and units & {unit for _, unit in source.new_numbers(sentence)})
