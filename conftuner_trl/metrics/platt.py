"""Platt scaling: turn scores into probabilities by logistic regression."""

import numpy as np
from sklearn.linear_model import LogisticRegression

from conftuner_trl.metrics.scores import Array


def platt(features: Array, correct: Array, new_features: Array) -> Array:
    """[new rows] probabilities for `new_features`, fitted on [rows, features] and their [rows] labels."""
    if len(set(correct.tolist())) < 2:
        return np.full(len(new_features), correct.mean())
    mean, deviation = features.mean(0), features.std(0) + 1e-9
    fitted = LogisticRegression().fit((features - mean) / deviation, correct)
    return fitted.predict_proba((new_features - mean) / deviation)[:, 1]
