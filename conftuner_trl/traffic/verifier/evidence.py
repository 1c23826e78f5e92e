"""What a verifier is shown of a conversation: all that may support a reply, and nothing that only repeats it."""

from collections.abc import Sequence

from conftuner_trl.evaluation.overlap import words_of
from conftuner_trl.records import Message
from conftuner_trl.traffic.verifier.conflicts import conflicts
from conftuner_trl.traffic.verifier.numbers import numbers_in
from conftuner_trl.traffic.verifier.sentences import split_sentences
from conftuner_trl.traffic.verifier.source import Source, terms_of

LEFT_OUT = "..."
# A user's last paragraph is their own words if it has no more than this many. A longer one is taken to be pasted.
_OWN_WORDS = 30
_RESTATED = 0.5  # the share of a user's terms that one sentence of a document must have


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
            remark = remark[:start] + _as_shown(source, remark[start:end]) + remark[end:]
        is_reply = turn["role"] == "assistant" and turn["content"]
        shown.append(turn | {"content": LEFT_OUT if is_reply else documents[index] + remark})
    return shown


def _as_shown(source: Source, sentence: str) -> str:
    """A user's sentence, left out if it changes a name or a number of the source's. One that restates it only asks."""
    (number, name, _), terms = conflicts(source, sentence), set(terms_of(sentence))
    units = {unit for _, unit in numbers_in(source.match_of(sentence))}
    if name or (number and units & {unit for _, unit in source.new_numbers(sentence)}):
        return LEFT_OUT
    return sentence.rstrip(".!?") + "?" if len(terms) > 1 and source.match(terms)[1] >= _RESTATED else sentence
