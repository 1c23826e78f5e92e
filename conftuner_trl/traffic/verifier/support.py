"""What a log's conversations offer as a source, and how much of a sentence they support, judged by words alone."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from conftuner_trl.evaluation.overlap import words_of
from conftuner_trl.records import Message
from conftuner_trl.traffic.verifier.sentences import split_sentences

# A longer sentence, such as a record in JSON, is cut at its commas.
_LONGEST_PIECE, _CLAUSE = 400, re.compile(r".{40,}?[,;] |.+", re.S)
# A piece that this share of the conversations have is an instruction.
_INSTRUCTION_SHARE, _FEWEST_ALIKE = 0.3, 3
_FEWEST_SOURCE_WORDS = 8
# Text that conversations share is a document if it has more words than this, and gives the usual reply this support.
_LONGEST_INSTRUCTION, _DRAWN_ON = 60, 0.3


@dataclass(frozen=True)
class Piece:
    """A sentence of a conversation, which lies from `start` to `end` in the turn with that index."""

    turn: int
    start: int
    end: int
    text: str


def _pieces(messages: Sequence[Message]) -> Iterator[Piece]:
    for index, turn in enumerate(messages):
        for start, end in split_sentences(text := turn["content"]) if turn["role"] != "assistant" else ():
            clauses = (clause.span() for clause in _CLAUSE.finditer(text, start, end))
            for first, last in clauses if end - start > _LONGEST_PIECE else [(start, end)]:
                yield Piece(index, first, last, text[first:last])


class Sources:
    """The sources of a log's conversations.

    Attributes:
        pieces: for each conversation, its sentences without the instructions and the last question.
        counts: how many of the log's sentences have each word.
    """

    def __init__(self, conversations: Sequence[Sequence[Message]], replies: Sequence[str]) -> None:
        found = [list(_pieces(messages)) for messages in conversations]
        repeats = Counter(text for pieces in found for text in {piece.text for piece in pieces})
        usual = {
            text for text, count in repeats.items() if count >= max(_FEWEST_ALIKE, _INSTRUCTION_SHARE * len(found))
        }
        self.counts = Counter(word for text in repeats for word in set(words_of(text)))
        self._sentences = len(repeats)
        known = set(shared := words_of(" ".join(usual)))
        if len(shared) > _LONGEST_INSTRUCTION and median(self.support(reply, known) for reply in replies) >= _DRAWN_ON:
            usual = set()
        self.pieces = [
            [piece for piece in pieces if piece.text not in usual and not _is_question(piece, pieces, messages)]
            for pieces, messages in zip(found, conversations, strict=True)
        ]

    @property
    def are_missing(self) -> bool:
        """Whether the usual conversation has nothing to check a reply against."""
        sizes = [sum(len(words_of(piece.text)) for piece in pieces) for pieces in self.pieces]
        return median(sizes or [0]) < _FEWEST_SOURCE_WORDS

    def rarity(self, word: str) -> float:
        """The word's inverse document frequency, by which common words weigh little in any language."""
        return math.log((self._sentences + 2) / (self.counts[word] + 1))

    def support(self, sentence: str, known: set[str]) -> float:
        """The share of the sentence's words that are `known`, weighted by their rarity."""
        weights = {word: self.rarity(word) for word in words_of(sentence)}
        return sum(weights[word] for word in weights if word in known) / (sum(weights.values()) or 1)


def _is_question(piece: Piece, pieces: Sequence[Piece], messages: Sequence[Message]) -> bool:
    """Whether the piece is the user's last sentence, and either asks something or is all that they said."""
    asked = [other for other in pieces if messages[other.turn]["role"] == "user"]
    if not asked or piece is not asked[-1]:
        return False
    return piece.text.endswith(("?", "？")) or len(asked) == 1 or asked[-2].turn != piece.turn


def without_pieces(messages: Sequence[Message], cut: Sequence[Piece]) -> list[Message]:
    """The conversation with those pieces, which are in order, taken out."""
    kept = []
    for index, turn in enumerate(messages):
        text, parts, end = turn["content"], [], 0
        for piece in (piece for piece in cut if piece.turn == index):
            parts.append(text[end : piece.start])
            end = piece.end
        joined = re.sub(r"\s{2,}", lambda gap: "\n\n" if "\n" in gap[0] else " ", "".join([*parts, text[end:]]))
        kept.append(turn | {"content": joined.strip()} if parts else turn)
    return kept
