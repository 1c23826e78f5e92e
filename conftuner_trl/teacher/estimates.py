"""The teacher: an estimate of the chance that each training answer is right, from what the starting model computes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from conftuner_trl.evaluation.logistic import platt

_FOLDS = 10
RIDGE = 3.0


@dataclass(frozen=True)
class Estimates:
    """[rows] chances that each answer is right: by the whole `teacher`, and by its hidden-state `probe` alone."""

    teacher: Tensor
    probe: Tensor


def fit_teacher(
    hidden: Tensor,
    statistics: Tensor,
    correct: Tensor,
    questions: Tensor,
    ridge: float = RIDGE,
    tasks: Tensor | None = None,
) -> Estimates:
    """Combine a linear probe on hidden states with statistics of the answer's tokens, by logistic regression.

    Args:
        hidden: [rows, size] hidden states.
        statistics: [rows, statistics], such as the answer's log-probability.
        correct: [rows] labels. A row with NaN gets an estimate, and takes no part in the fit.
        questions: [rows] numbers, alike for rows that answer the same question.
        ridge: the probe's penalty.
        tasks: [rows] numbers of the tasks of a mixture. The probe is then scored on tasks that it was not fitted on, so
            that it gets weight only for what transfers. Each task's own accuracy is added as an offset.
    """
    known = ~correct.isnan()
    score = ridge_scores(hidden, correct, questions if tasks is None else tasks, ridge)[1][:, None]
    offsets = score[:, :0] if tasks is None else (tasks[:, None] == tasks[known].unique()).float()
    teacher, probe = (
        torch.tensor(platt(x[known].numpy(), correct[known].numpy(), x.numpy()), dtype=torch.float32)
        for x in (torch.cat([score, *others], 1).double() for others in ([offsets, statistics], [offsets]))
    )
    return Estimates(teacher, probe)


def ridge_scores(
    hidden: Tensor, correct: Tensor, questions: Tensor, ridge: float, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """[rows] scores of a ridge regression on all labelled rows, and those of fits that left out the row's group.

    It is solved on the device of `hidden`. All else, the scores included, is in main memory.
    """
    known, x = ~correct.isnan(), hidden.float()
    w = torch.ones(len(x)) if weights is None else weights.float()
    share, root = w[known] / w[known].sum(), w.sqrt()
    # Rows that are scaled by the roots of their weights give the weighted fit.
    x = (x - share.to(x) @ x[known]) / (x.std(0, correction=0) + 1e-6) / x.shape[1] ** 0.5 * root.to(x)[:, None]
    y = ((correct - share @ correct[known]).nan_to_num() * root).to(x)
    if known.sum() < x.shape[1]:  # the same inner products with the labelled rows, in fewer columns
        x = x @ torch.linalg.qr(x[known].T).Q
    # w = (X'X + ridge I)^-1 X'y, where a fold's own rows are taken out of both sums.
    gram, moment = x[known].T @ x[known] + ridge * torch.eye(x.shape[1], device=x.device), x.T @ y
    fitted = x @ torch.linalg.solve_ex(gram, moment).result
    scores = fitted.clone()
    for fold in range(_FOLDS):
        held = known & (questions % _FOLDS == fold)
        scores[held] = x[held] @ torch.linalg.solve_ex(gram - x[held].T @ x[held], moment - x[held].T @ y[held]).result
    fitted, scores = torch.stack([fitted, scores]).cpu() / root
    return fitted, scores
