"""What a reply's words alone say: how many its source lacks, and which they are. These are a verifier's free rivals."""

import math
import re
from collections.abc import Sequence

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

from conftuner_trl.metrics.scores import Array

OVERLAP_FEATURES = (
    *("length", "new numbers"),
    *(f"{measure} of new {unit}" for unit in ("words", "pairs", "triples") for measure in ("count", "share")),
)
# Scripts that are written without spaces are compared by character.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def word_runs(text: str) -> list[list[tuple[str, ...]]]:
    """The text's words, their pairs and their triples."""
    words = _words(text)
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


def bag_of_words(texts: Sequence[str], correct: Array, new_texts: Sequence[str]) -> Array:
    """[new texts] probabilities, from a logistic regression on the TF-IDF of words and pairs."""
    if len(set(correct.tolist())) < 2 or not any(map(_words, texts)):
        return np.full(len(new_texts), correct.mean())
    counter = TfidfVectorizer(tokenizer=_words, token_pattern=None, ngram_range=(1, 2), sublinear_tf=True)
    fitted = LogisticRegression(C=3, max_iter=1000).fit(counter.fit_transform(texts), correct)
    return fitted.predict_proba(counter.transform(new_texts))[:, 1]
