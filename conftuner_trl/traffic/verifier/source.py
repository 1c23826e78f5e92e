"""A conversation, indexed so that the sentence which is most like a claim is quick to find."""

import re
import unicodedata
from collections import Counter, defaultdict

from conftuner_trl.evaluation.overlap import words_of
from conftuner_trl.traffic.verifier.numbers import Number, lacking, numbers_in

_BREAK = re.compile(r"(?<=[^\W\d][.!?])\s+|(?<=\d[.!?])\s+(?=[A-Z])|\n")
_NAME = re.compile(r"(?<=[\w,] )(?!\w\w-)[^\W\d_]{2,}|\b[^\W\d_]{2,}(?= [A-Z][a-z])")
# A state's code, as in "Fresno, CA", which stands for a name that starts so.
_CODE = re.compile(r'(?:[a-z], |": "|; [a-z]+: )([A-Z]{2})\b')
_AFTERNOON = re.compile(r"\b(1[3-9]|2[0-3]):([0-5]?\d)\b|\b(1[01]|[1-9])(?::([0-5]\d))? ?p\.?m\b", re.I)
_CALENDAR = words_of(
    "Monday Tuesday Wednesday Thursday Friday Saturday Sunday "
    "January February March April June July August September October November December"
)
_FUNCTION_WORDS = set(
    """a an the and or but if then than that this these those there here is are was were be been being am has have
    had do does did of in on at to for from by with as into about over it its they them their he she his her him
    you your we our also which who whom whose what when where while will would can could may might should such so
    some any each other both not no yes s t ll re ve however additionally overall therefore including""".split()
)
# Words are compared by this many first letters, and weigh as many as they have up to that.
_STEM = 5
_ENDING = re.compile(r"(?<=[a-z]{3})(?:ing|ed|(?:ie|e|y)?s?)\Z")
# A word that more of the source's sentences have doesn't help to find one.
_COMMON = 50


class Source:
    """The `text` that claims are checked against, indexed by `stems`: each word's first letters, less any ending."""

    def __init__(self, text: str) -> None:
        self.text, self.stems = text, stems_of(text)
        self.stems |= {_stem(word) for word in _CALENDAR if word[:3] in self.stems}
        self._numbers, self._codes = numbers_in(text), tuple({code.casefold() for code in _CODE.findall(text)})
        self._sentences = [piece for piece in _BREAK.split(text) if "?" not in piece]  # a question states nothing
        self._having = defaultdict(list)
        for index, sentence in enumerate(self._sentences):
            for stem in stems_of(sentence):
                self._having[stem].append(index)

    def on_its_clock(self, claim: str) -> str:
        """The claim, with each time on the other of the 12- and the 24-hour clock if only so the source has it."""

        def known(time: re.Match[str]) -> str:
            other = _on_other_clock(time)
            return time[0] if time[0] in self.text or lacking(numbers_in(other), self._numbers) else other

        return _AFTERNOON.sub(known, claim)

    def new_numbers(self, claim: str) -> set[Number]:
        """The claim's numbers that the source lacks."""
        return lacking(numbers_in(self.on_its_clock(claim)), self._numbers)

    def new_names(self, claim: str) -> set[str]:
        """The stems of the claim's names that the source lacks, even as a state's code such as "CA"."""
        return {name for name in names_in(claim) - self.stems if not name.startswith(self._codes)}

    def quotes(self, claim: str) -> bool:
        """Whether one sentence has the claim word for word. A term or two could be there by chance."""
        said, sentence = words_of(claim), words_of(self.match_of(claim))
        wanted = " ".join(said[said[:1] == ["that"] :])  # left over from "the text says that"
        return len(terms_of(claim)) > 2 and f" {wanted} " in f" {' '.join(sentence)} "

    def match_of(self, claim: str) -> str:
        """The sentence that is most like the claim."""
        return self.match(stems_of(claim))[0]

    def match(self, stems: set[str]) -> tuple[str, float]:
        """The sentence that has most of those stems, and the share of them that it has."""
        shared = Counter[int]()
        for stem in stems & self._having.keys():
            shared.update(dict.fromkeys(self._having[stem] if len(self._having[stem]) <= _COMMON else (), len(stem)))
        best = min(shared, key=lambda index: (-shared[index], index), default=None)
        return ("", 0.0) if best is None else (self._sentences[best], shared[best] / sum(map(len, stems)))


def _on_other_clock(time: re.Match[str]) -> str:
    hour = int(time[1]) - 12 if time[1] else int(time[3]) + 12
    return f"{hour}:{time[2] or time[4] or 0:0>2}"


def stems_of(text: str) -> set[str]:
    """The first letters of each word, without an ending such as "s" or "ed"."""
    return set(map(_stem, words_of(text)))


def terms_of(text: str) -> list[str]:
    """The stems of the text's words in order, without those of English function words."""
    return [_stem(word) for word in words_of(text) if word not in _FUNCTION_WORDS]


def names_in(text: str) -> set[str]:
    """The stems of the capitalised words that follow another word, or come before another of their kind."""
    names = [word for word in _NAME.findall(text) if word.istitle()]
    return {_stem(word) for word in words_of(" ".join(names)) if word not in _FUNCTION_WORDS}


def _stem(word: str) -> str:
    return _ENDING.sub("", unicodedata.normalize("NFKC", word[: 2 * _STEM]))[:_STEM]
