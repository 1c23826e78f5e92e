"""What a reply's words alone say: how many of them its source lacks. This is a verifier's free rival."""

import math
import re
from collections.abc import Sequence

OVERLAP_FEATURES = (
    *("length", "new numbers"),
    *(f"{measure} of new {unit}" for unit in ("words", "pairs", "triples") for measure in ("count", "share")),
)
# Scripts that are written without spaces are compared by character.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")


def words_of(text: str) -> list[str]:
    """The text's words in lower case. In a script without spaces, each character is a word."""
    return _WORD.findall(text.casefold())


def word_runs(text: str) -> list[list[tuple[str, ...]]]:
    """The text's words, their pairs and their triples."""
    words = words_of(text)
    return [list(zip(*(words[i:] for i in range(size)), strict=False)) for size in (1, 2, 3)]


def overlap_features(source: str, texts: Sequence[str]) -> list[list[float]]:
    """`OVERLAP_FEATURES` for each of the texts. Counts are on a log scale."""
    known, found = {run for runs in word_runs(source) for run in runs}, []
    for runs in map(word_runs, texts):
        new = [[run for run in of_size if run not in known] for of_size in runs]
        features = [math.log1p(len(runs[0])), math.log1p(sum(word[0].isdigit() for (word,) in new[0]))]
        for lacking, of_size in zip(new, runs, strict=True):
            features += [math.log1p(len(lacking)), len(lacking) / max(1, len(of_size))]
        found.append(features)
    return found
