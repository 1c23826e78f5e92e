"""The verifier's loss. A reply has no level of its own: its confidence is the product of its sentences'."""

import torch
from torch import Tensor

from conftuner_trl.trainer.objective import Objective


def product_brier_score(log_q: Tensor, correct: Tensor, values: Tensor) -> Tensor:
    """The tokenized Brier score of a reply whose confidence is the product of its sentences' levels.

    Args:
        log_q: [sentences, levels] log-probabilities of each sentence's levels.
        correct: [] 1 if the whole reply was right, and 0 if any of it was wrong.
        values: [levels] the probability that each level stands for.
    """
    # The levels are drawn independently, so the mean of their product, and of its square, are products of means.
    mean, mean_square = ((log_q.exp() @ values**power).prod() for power in (1, 2))
    return correct**2 - 2 * correct * mean + mean_square


class SentenceObjective(Objective):
    """A verifier's loss, in which the whole reply is scored by its sentences' product, with no teacher's term."""

    def brier_scores(self, log_q: Tensor, correct: Tensor, values: Tensor, sizes: list[int]) -> Tensor:
        """The tokenized Brier scores of each reply in turn: first the whole reply's, and then each sentence's."""
        scores = super().brier_scores(log_q, correct, values, sizes)
        pairs = zip(log_q.split(sizes), correct.split(sizes), strict=True)
        wholes = [product_brier_score(levels[1:], labels[0], values) for levels, labels in pairs]
        scores[[i == 0 for size in sizes for i in range(size)]] = torch.stack(wholes)
        return scores

    def stated(self, forks: Tensor, values: Tensor, sizes: list[int]) -> Tensor:
        """Each reply's confidence, which follows from its sentences'."""
        return values.new_tensor([self.levels.read(own)["stated"][0] for own in forks.detach().cpu().split(sizes)])
