"""A verifier's `calibrated`: logistic regressions on a score and on word overlap, which need no stored word."""

import numpy as np
from scipy.special import logit
from sklearn.linear_model import LogisticRegression

from conftuner_trl.metrics.calibrator import Calibrator
from conftuner_trl.metrics.scores import Array

_EDGE = 1e-4
# The inverse of the ridge penalty on the overlap's standardised weights. The score's is a hundredth of that penalty.
_C, _SCORE_SCALE = 0.1, 10
# Without spans, the share of a wrong reply's sentences that are first taken to be right, and how often that is refined.
FIRST_GUESS, ROUNDS = 0.8, 3


def log_odds(probabilities: Array | list[float]) -> Array:
    """Finite even at 0 and 1."""
    return logit(np.clip(probabilities, _EDGE, 1 - _EDGE))


def fit_on_score(inputs: Array, correct: Array) -> Calibrator:
    """From [rows, 1 + features] inputs, a score first, and [rows] labels. These may be chances, or NaN to leave out."""
    inputs, correct = inputs[~np.isnan(correct)], correct[~np.isnan(correct)]
    mean, deviation = inputs.mean(0), inputs.std(0) + 1e-3
    deviation[0] /= _SCORE_SCALE

    def fitted(x: Array) -> LogisticRegression:
        # Each row stands once as right and once as wrong, weighted by its label. The floor keeps one class finite.
        weights = np.concatenate([correct, 1 - correct]).clip(_EDGE)
        return LogisticRegression(C=_C, max_iter=1000).fit(np.vstack([x, x]), np.repeat([1, 0], len(x)), weights)

    x = (inputs - mean) / deviation
    regression = fitted(x)
    if regression.coef_[0, 0] < 0:  # a score that points the wrong way does so by chance
        regression = fitted(x * (np.arange(x.shape[1]) > 0))
    weights = regression.coef_[0] / deviation
    intercept = float(regression.intercept_[0] - weights @ mean)
    return Calibrator([intercept, *weights.tolist()], [0.0, 0.0], inputs.min(0).tolist(), inputs.max(0).tolist())


def all_right(chances: Array, reply_of: Array, replies: int) -> Array:
    """[replies] the product of each one's sentences' `chances`. `reply_of` numbers each sentence's reply."""
    return np.exp(np.bincount(reply_of, np.log(np.clip(chances, _EDGE, 1 - _EDGE)), replies))


def expected_labels(labels: Array, chances: Array, reply_of: Array, correct: Array) -> Array:
    """[sentences] labels, with a chance in place of each NaN whose reply is known to be wrong.

    That is the chance that the sentence is right, given that at least one of its reply's is not.
    """
    whole = all_right(chances, reply_of, len(correct))[reply_of]
    given_wrong = ((chances - whole) / (1 - whole)).clip(0, 1)
    return np.where(np.isnan(labels) & (correct[reply_of] == 0), given_wrong, labels)
