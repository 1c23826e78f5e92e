"""Estimate the chance that each training answer is right, from what the starting model already computes."""

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from .metrics import Array

_FOLDS = 10
_RIDGE = 3.0


def platt(features: Array, correct: Array, new_features: Array) -> Array:
    """Probabilities for `new_features`, by logistic regression on [rows, features]."""
    if len(set(correct.tolist())) < 2:
        return np.full(len(new_features), correct.mean())
    centre, spread = features.mean(0), features.std(0) + 1e-9
    fitted = LogisticRegression().fit((features - centre) / spread, correct)
    return fitted.predict_proba((new_features - centre) / spread)[:, 1]


def _probe(hidden: Tensor, correct: Tensor, questions: Tensor) -> Tensor:
    """A ridge probe's score for each row, from a fit that saw no answer to that row's question."""
    x = hidden.float()
    x = (x - x.mean(0)) / (x.std(0, correction=0) + 1e-6) / x.shape[1] ** 0.5
    y = correct - correct.mean()
    if len(x) < x.shape[1]:  # the same inner products, in fewer columns
        x = torch.linalg.qr(x.T, mode="r").R.T
    gram, moment = x.T @ x + _RIDGE * torch.eye(x.shape[1]), x.T @ y
    scores = torch.zeros(len(x))
    for fold in range(_FOLDS):
        held = questions % _FOLDS == fold
        scores[held] = x[held] @ torch.linalg.solve(gram - x[held].T @ x[held], moment - x[held].T @ y[held])
    return scores


def estimate(hidden: Tensor, statistics: Tensor, correct: Tensor, questions: Tensor) -> Tensor:
    """[rows] probabilities, from a probe on `hidden` states combined with `statistics` of the answers' tokens.

    `questions` numbers the rows, alike where they answer the same question.
    """
    features = torch.cat([_probe(hidden, correct, questions)[:, None], statistics], 1).double().numpy()
    return torch.tensor(platt(features, correct.numpy(), features), dtype=torch.float32)
