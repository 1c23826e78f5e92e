"""A bag of words that stores no word: each word and pair is hashed into a bucket, which many others share."""

import zlib
from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.linear_model import LogisticRegression

from conftuner_trl.metrics.scores import Array
from conftuner_trl.metrics.words import word_runs

BUCKETS, _FOLDS = 4_096, 5
Buckets = Sequence[float]


def buckets_of(text: str) -> list[int]:
    """The buckets that the text's words and pairs fall into."""
    words, pairs, _ = word_runs(text)
    return sorted({zlib.crc32(" ".join(run).encode(errors="replace")) % BUCKETS for run in words + pairs})


def wording_scores(texts: Sequence[Buckets], weights: Sequence[float]) -> Array:
    """[texts] scores, which rise with the chance of being right."""
    return _matrix(texts) @ np.array(weights)


def fit_wording(texts: Sequence[Buckets], correct: Array, groups: Array) -> tuple[list[float], Array] | None:
    """A weight for each bucket, and the [texts] scores out of fold. None if those tell nothing of the labels."""
    x, folds, scores = _matrix(texts), groups % _FOLDS, np.zeros(len(texts))

    def weights(chosen: Array) -> Array:
        if len(set(correct[chosen] > 0.5)) < 2:
            return np.zeros(BUCKETS)
        return LogisticRegression(C=3, max_iter=1000).fit(x[chosen], correct[chosen] > 0.5).coef_[0]

    whole = weights(folds >= 0)
    for fold in np.unique(folds):
        own = x @ weights(folds != fold)
        # Each fit has an intercept of its own, so its scores are moved to where the whole fit's lie.
        scores[folds == fold] = (own - own.mean() + (x @ whole).mean())[folds == fold]
    # The correlation must be two standard errors above 0.
    evidence = (scores - scores.mean()) @ correct - 2 * scores.std() * correct.std() * len(texts) ** 0.5
    return (whole.round(4).tolist(), scores) if evidence > 1e-9 else None


def _matrix(texts: Sequence[Buckets]) -> csr_matrix:
    """[texts, buckets], with each row of length 1."""
    values = [len(text) ** -0.5 for text in texts for _ in text]
    buckets = np.array([bucket for text in texts for bucket in text], dtype=int)
    return csr_matrix((values, buckets, np.cumsum([0, *map(len, texts)])), (len(texts), BUCKETS))
