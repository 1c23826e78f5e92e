"""Whether a log's conversations hold a source that their replies can be checked against."""

from collections import Counter
from collections.abc import Sequence
from statistics import median

from conftuner_trl.evaluation.overlap import words_of
from conftuner_trl.prompting.prompts import Prompt
from conftuner_trl.records import Message, Record
from conftuner_trl.storage import fingerprint
from conftuner_trl.traffic.verifier.sentences import split_sentences
from conftuner_trl.traffic.verifier.source import stems_of, terms_of

# A sentence that this share of the conversations have is an instruction.
_INSTRUCTION_SHARE, _FEWEST_ALIKE = 0.3, 3
_FEWEST_SOURCE_WORDS = 8
# Text that conversations share is a document if it has more words than this, and this share of the usual reply's terms.
_LONGEST_INSTRUCTION, _DRAWN_ON = 60, 0.3


def has_no_source(records: Sequence[Record], prompt: Prompt) -> bool:
    """Whether the usual conversation has only instructions and a question, so that replies come from memory."""
    distinct = {fingerprint(prompt.messages(r)): r for r in records if r.get("response") and not r.get("tool_calls")}
    found = [_statements(prompt.messages(record)) for record in distinct.values()]
    repeats = Counter(text for texts in found for text in set(texts))
    usual = {text for text, count in repeats.items() if count >= max(_FEWEST_ALIKE, _INSTRUCTION_SHARE * len(found))}
    known, replies = stems_of(shared := " ".join(usual)), (terms_of(r["response"] or "") for r in distinct.values())
    shares = [sum(term in known for term in terms) / max(1, len(terms)) for terms in replies]
    if len(words_of(shared)) > _LONGEST_INSTRUCTION and median(shares) >= _DRAWN_ON:
        return False
    sizes = [sum(len(words_of(text)) for text in texts if text not in usual) for texts in found]
    return median(sizes or [0]) < _FEWEST_SOURCE_WORDS


def _statements(messages: Sequence[Message]) -> list[str]:
    """The sentences that the writer was given, less the user's last if it asks something or is all that they said."""
    last, found = max((i for i, turn in enumerate(messages) if turn["role"] == "user"), default=None), []
    for index, turn in enumerate(messages):
        texts = [turn["content"][start:end] for start, end in split_sentences(turn["content"])]
        is_short = len(texts) == 1 and len(texts[0]) <= 400  # a record in JSON is one long sentence
        asks = index == last and texts and (is_short or texts[-1].endswith(("?", "？")))
        found += [] if turn["role"] == "assistant" else texts[:-1] if asks else texts
    return found
