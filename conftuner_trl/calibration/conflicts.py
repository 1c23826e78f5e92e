"""Plain conflicts between a sentence and the source's sentence that is most like it.

Counting new words misses these, since one word decides, and so does a linear probe on a small model.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from conftuner_trl.metrics.words import words_of

CONFLICTS = ("other number", "other name", "other polarity")
_BREAK = re.compile(r"(?<=[^\W\d][.!?])\s+|(?<=\d[.!?])\s+(?=[A-Z])|\n")
# A citation's number or a list's claims nothing.
_MARK = re.compile(r"\[\^?\d+(?:, ?\d+)*\]|\A\W*\d+[.)]\s")
_NAME = re.compile(r"(?<=[\w,] )[^\W\d_]{2,}")
# It is no denial of a fact to say that the source doesn't give it, or to open with "No,".
_NEGATION = re.compile(
    r"(?:\b(?:not|no(?![,.!:;])|never|cannot|none|neither|nor)|n['’]t)\b"
    r"(?! (?:\w+ly )?(?:only|just|say|state|mention|specif|know|find|tell|sure|inform|answer"
    r"|provided in|provide (?:\w+ ){0,2}(?:inform|detail|answer)))",
    re.I,
)
# A pair of sentences with none of these is in another language, where "no" may mean anything.
_ENGLISH = re.compile(r"\b(?:the|is|are|were|and|of|to|we|you|with|has|have|for|it|not|never|cannot)\b|n['’]t", re.I)
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*(?::[0-5]\d)?")
_SPELLED = {
    word: str(n) for n, word in enumerate(words_of("two three four five six seven eight nine ten eleven twelve"), 2)
}
# Words are compared by this many first letters, and weigh as many as they have up to that.
_STEM = 5
# The share of a sentence that its match must have for a conflict in polarity, and for one of names.
_POLARITY_MATCH, _NAME_MATCH = 0.6, 0.3
# A word that more of the source's sentences have doesn't help to find one.
_COMMON = 50


def conflicts(source: str, sentences: Sequence[str]) -> list[list[float]]:
    """For each of the sentences, 1 or 0 for each of `CONFLICTS`. Polarity is known only in English."""
    pieces = [piece for piece in _BREAK.split(source) if "?" not in piece]  # a question states nothing
    having, known_numbers, known_stems = defaultdict(list), _numbers(source), _stems(source)
    for index, piece in enumerate(pieces):
        for stem in _stems(piece):
            having[stem].append(index)
    found = []
    for sentence in (_MARK.sub("", sentence) for sentence in sentences):
        stems, shared = _stems(_NEGATION.sub("", sentence)), Counter[int]()
        for stem in stems & having.keys():
            shared.update(dict.fromkeys(having[stem] if len(having[stem]) <= _COMMON else (), len(stem)))
        best = min(shared, key=lambda index: (-shared[index], index), default=None)
        match, share = ("", 0.0) if best is None else (pieces[best], shared[best] / sum(map(len, stems)))
        # One is put in another's place: the sentence has a new one, and lacks one of its match's.
        number = _numbers(sentence) - known_numbers and _numbers(match) - _numbers(sentence)
        name = _names(sentence) - known_stems and _names(f"_ {match}") - stems and share >= _NAME_MATCH
        polarity = share >= _POLARITY_MATCH and _differs_in_polarity(sentence, match)
        found.append([float(bool(conflict)) for conflict in (number, name, polarity)])
    return found


def _stems(text: str) -> set[str]:
    return {word[:_STEM] for word in words_of(text)}


def _numbers(text: str) -> set[str]:
    """In one spelling, so that 1,000 is 1000, 12,50 is 12.5, and 17:00 is 17."""
    found = {_SPELLED[word] for word in words_of(text) if word in _SPELLED}
    for number in _NUMBER.findall(text):
        whole, _, fraction = re.sub("[,:]", ".", re.sub(r"(?<!\A0)[.,](?=\d{3}\b)", "", number)).partition(".")
        found.add(f"{whole.lstrip('0')}.{fraction.rstrip('0')}".rstrip(".") or "0")
    return found


def _names(text: str) -> set[str]:
    return {word.casefold()[:_STEM] for word in _NAME.findall(text) if word.istitle()}


def _differs_in_polarity(sentence: str, match: str) -> bool:
    """A negation that only the source has counts if the sentence has the words that it denies."""
    if not _ENGLISH.search(f"{sentence} {match}"):
        return False
    if _NEGATION.search(sentence):
        return not _NEGATION.search(match)
    denied = (words_of(match[found.end() :])[:2] for found in _NEGATION.finditer(match))
    return any(words and _stems(" ".join(words)) <= _stems(sentence) for words in denied)
