"""The teacher: an estimate of the chance that each training answer is right, from what the starting model computes."""

import torch
from torch import Tensor

from conftuner_trl.metrics.platt import platt

_FOLDS = 10
_RIDGE = 3.0


def estimate(hidden: Tensor, statistics: Tensor, correct: Tensor, questions: Tensor) -> Tensor:
    """Combine a linear probe on hidden states with statistics of the answer's tokens, by logistic regression.

    Args:
        hidden: [rows, size] hidden states.
        statistics: [rows, statistics], such as the answer's log-probability.
        correct: [rows] labels.
        questions: [rows] numbers, alike for rows that answer the same question.

    Returns:
        [rows] probabilities.
    """
    features = torch.cat([_out_of_fold_probe(hidden, correct, questions)[:, None], statistics], 1).double().numpy()
    return torch.tensor(platt(features, correct.numpy(), features), dtype=torch.float32)


def _out_of_fold_probe(hidden: Tensor, correct: Tensor, questions: Tensor) -> Tensor:
    """[rows] scores of a ridge regression, each from a fit that saw no answer to that row's question."""
    x = hidden.float()
    x = (x - x.mean(0)) / (x.std(0, correction=0) + 1e-6) / x.shape[1] ** 0.5
    y = correct - correct.mean()
    if len(x) < x.shape[1]:  # the same inner products, in fewer columns
        x = torch.linalg.qr(x.T, mode="r").R.T
    # w = (X'X + ridge I)^-1 X'y, where a fold's own rows are taken out of both sums.
    gram, moment = x.T @ x + _RIDGE * torch.eye(x.shape[1]), x.T @ y
    scores = torch.zeros(len(x))
    for fold in range(_FOLDS):
        held = questions % _FOLDS == fold
        scores[held] = x[held] @ torch.linalg.solve(gram - x[held].T @ x[held], moment - x[held].T @ y[held])
    return scores
