"""Small edits that make a supported sentence contradict its source: another number, another name, or a negation."""

import random
import re
from collections.abc import Sequence

from conftuner_trl.evaluation.overlap import words_of
from conftuner_trl.traffic.verifier.support import Sources

# Not a list's number, nor a citation's.
_NUMBER = re.compile(r"(?<=[^\w\[\n])\d{1,6}(?![\d\]])")
_WORD = re.compile(r"[^\W\d_]{4,}")
_NEGATED = re.compile(r"(?<=\w) (?:not|never)\b(?! only)|(?<=\bcan)not\b|(?<=\w)(?<!\bca)(?<!\bwo)n['’]t\b", re.I)
_AUXILIARY = re.compile(r"(?<=\w )(?:is|are|was|were|will|can|should|must|(?:has|have)(?= been))\b")
_ENGLISH = {"the", "and", "of", "to", "is", "that", "with", "are", "you", "it"}
_ENGLISH_SHARE, _NAME_SHARE = 0.06, 0.002


class Editor:
    """Edits the sentences of one log. Negations are made only in English."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        texts = dict.fromkeys(piece.text for pieces in sources.pieces for piece in pieces)
        words = [word for text in texts for word in words_of(text)]
        self.is_english = sum(word in _ENGLISH for word in words) > _ENGLISH_SHARE * len(words)
        self._has_names = sum(len(_capitalised(text)) for text in texts) > _NAME_SHARE * len(words)
        self._names = [found[0] for text in texts for found in self._names_in(text)]

    def contradict(self, sentence: str, source: str, draw: random.Random) -> str | None:
        """The sentence with one edit, if it allows any. Only what the `source` states is changed."""
        known = set(words_of(source))
        edits = [self._other_number(sentence, source, known, draw), self._other_name(sentence, source, known, draw)]
        edits.append(_negated(sentence) if self.is_english else None)
        return draw.choice(made) if (made := [edit for edit in edits if edit]) else None

    def _other_number(self, sentence: str, source: str, known: set[str], draw: random.Random) -> str | None:
        if not (numbers := [found for found in _NUMBER.finditer(sentence) if found[0] in known]):
            return None
        value = int((found := draw.choice(numbers))[0])
        step = draw.randint(1, max(3, min(value // 2, 30)))
        near = [str(value + step if draw.random() < 0.5 or step >= value else value - step)]
        return _replaced(found, draw.choice(_from_source(_NUMBER.findall(source), sentence, draw) or near))

    def _other_name(self, sentence: str, source: str, known: set[str], draw: random.Random) -> str | None:
        names = [found for found in self._names_in(sentence) if found[0].casefold() in known]
        others = _from_source([found[0] for found in self._names_in(source)], sentence, draw)
        others = others or [name for name in draw.choices(self._names or [""], k=8) if name.casefold() not in known]
        return _replaced(draw.choice(names), draw.choice(others)) if names and any(others) else None

    def _names_in(self, text: str) -> Sequence[re.Match[str]]:
        """The text's names, which are its capitalised words. In a log without capitals, its rarest word stands in."""
        if self._has_names:
            return _capitalised(text)
        return sorted(_WORD.finditer(text), key=lambda found: self.sources.rarity(found[0].casefold()))[-1:]


def _capitalised(text: str) -> list[re.Match[str]]:
    """The capitalised words that follow another word."""
    words = _WORD.finditer(text)
    return [
        word for word in words if word[0].istitle() and re.fullmatch(r"[\w,] ", text[word.start() - 2 : word.start()])
    ]


def _from_source(candidates: Sequence[str], sentence: str, draw: random.Random) -> list[str]:
    """A third of the time, the candidates that the sentence lacks, for a mix-up that adds no new word. Else none."""
    return [other for other in candidates if other not in sentence] if draw.random() < 1 / 3 else []


def _negated(sentence: str) -> str | None:
    if found := _NEGATED.search(sentence):
        return _replaced(found, "")
    found = _AUXILIARY.search(sentence)
    return found and _replaced(found, "cannot" if found[0] == "can" else f"{found[0]} not")


def _replaced(found: re.Match[str], text: str) -> str:
    return found.string[: found.start()] + text + found.string[found.end() :]
