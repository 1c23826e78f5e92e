"""The tokenized Brier score, and the terms that help it to be optimised."""

import torch
from torch import Tensor

from .errors import ConfTunerError


def tokenized_brier_score(logits: Tensor, correct: Tensor, values: Tensor | None = None) -> Tensor:
    """`sum_i q_i * (correct - values_i)^2`, where q is the softmax of `logits`. Lower is better.

    Args:
        logits: [batch, N + 1] scores of the confidence levels.
        correct: [batch], 1 where the answer was right and 0 where it was wrong.
        values: the probability that each level stands for. By default, level i stands for i / N.

    Returns:
        [batch] losses. Their expectation is lowest with all of q on the level nearest the chance of being right.
    """
    correct = torch.as_tensor(correct, device=logits.device)
    if logits.shape[:-1] != correct.shape or logits.shape[-1] < 2:
        raise ConfTunerError(
            f"Expected logits [batch, levels] with two levels or more, and correct [batch]; got {list(logits.shape)} "
            f"and {list(correct.shape)}."
        )
    q = logits.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    if values is None:
        values = torch.linspace(0, 1, q.shape[-1], dtype=q.dtype, device=q.device)
    return (q * (correct.to(q.dtype)[..., None] - values) ** 2).sum(-1)


def coarse_kl(logprobs: Tensor, target: Tensor) -> Tensor:
    """KL(target, model) from the log-probabilities of the same few tokens, with all other tokens as one outcome."""
    rest, target_rest = ((1 - side.exp().sum(-1)).clamp(min=1e-5) for side in (logprobs, target))
    return (target.exp() * (target - logprobs)).sum(-1) + target_rest * (target_rest / rest).log()


def bell(centres: Tensor, values: Tensor) -> Tensor:
    """[batch, levels]: the share of heads in 100 tosses of a coin with each chance, given to the nearest level.

    Its mean and its peak both lie at the centre, even next to 0 and 1, where a normal curve would pile up.
    """
    heads = torch.arange(101.0, device=values.device)
    chances = torch.distributions.Binomial(100, centres[:, None].clamp(1e-4, 1 - 1e-4)).log_prob(heads).softmax(-1)
    nearest = torch.bucketize(heads / 100 - 1e-4, (values[1:] + values[:-1]) / 2)
    return chances.new_zeros(len(centres), len(values)).index_add_(1, nearest, chances)


def teacher_loss(log_q: Tensor, teacher: Tensor, values: Tensor) -> Tensor:
    """[batch] pull of q towards the `teacher`'s probabilities, whose gradient lasts where the Brier score's dies.

    q's mean follows the teacher, and a bell around the teacher keeps q from saturating on one level. Another
    around q's own mean puts its peak there, since the peak is what greedy decoding writes.
    """
    mean = (log_q.exp() * values).sum(-1).clamp(1e-4, 1 - 1e-4)

    def divergence(target: Tensor, logprobs: Tensor) -> Tensor:
        return (torch.xlogy(target, target) - target * logprobs).sum(-1)

    return (
        8.0 * divergence(torch.stack([teacher, 1 - teacher], -1), torch.stack([mean, 1 - mean], -1).log())
        + 0.3 * divergence(bell(teacher, values), log_q)
        + 0.7 * divergence(bell(mean.detach(), values), log_q)
    )
