"""The one logistic regression, which the teacher, `calibrated` and the rivals all use."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from conftuner_trl.evaluation.scores import Array

EDGE = 1e-4
Bounds = Sequence[tuple[float | None, float | None]]


def log_odds(probabilities: Array | Sequence[float]) -> Array:
    """The probabilities' log-odds, clipped to be finite even at 0 and 1."""
    return logit(np.clip(probabilities, EDGE, 1 - EDGE))


def fit_logistic(
    x: Any,
    correct: Array,
    ridge: Array,
    lasso: Array | float = 0.0,
    bounds: Bounds | None = None,
    counts: Array | float = 1.0,
    offsets: Array | float = 0.0,
) -> tuple[Array, float]:
    """The intercept followed by the weights, and the penalised loss at those.

    Args:
        x: [rows, features] inputs, dense or sparse.
        correct: [rows] labels, which may be chances.
        ridge: [1 + features] penalties on half the square of the intercept and of each weight.
        lasso: penalties on the weights themselves, for those that `bounds` keep from being negative.
        bounds: the least and the most of the intercept and of each weight.
        counts: [rows] how much each row counts.
        offsets: [rows] log-odds that are added to what the weights give.
    """

    def loss(w: Array) -> tuple[float, Array]:
        z = w[0] + x @ w[1:] + offsets
        errors = counts * (expit(z) - correct)
        value = np.sum(counts * (np.logaddexp(0, z) - correct * z)) + np.sum(ridge * w**2 / 2 + lasso * w)
        return value, np.r_[errors.sum(), x.T @ errors] + ridge * w + lasso

    fitted = minimize(loss, np.zeros(len(ridge)), jac=True, method="L-BFGS-B", bounds=bounds)
    return fitted.x, fitted.fun


def predict_logistic(x: Any, correct: Array, new_x: Any, ridge: float = 1.0) -> Array:
    """[new rows] probabilities for `new_x`, from a fit on [rows, features] inputs and their [rows] labels."""
    if len(set(correct.tolist())) < 2:
        return np.full(new_x.shape[0], correct.mean())
    w, _ = fit_logistic(x, correct, np.r_[0, np.full(x.shape[1], ridge)])
    return expit(w[0] + new_x @ w[1:])


def platt(scores: Array, correct: Array, new_scores: Array) -> Array:
    """Platt scaling: probabilities for `new_scores`, from a logistic regression on the standardised `scores`."""
    mean, deviation = scores.mean(0), scores.std(0) + 1e-9
    return predict_logistic((scores - mean) / deviation, correct, (new_scores - mean) / deviation)
