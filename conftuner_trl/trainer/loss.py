"""The tokenized Brier score, and the terms that help it to be optimised."""

import torch
from torch import Tensor

from conftuner_trl.errors import ConfTunerError

# Probabilities are kept this far from 0 and 1 before a logarithm is taken.
_EPSILON = 1e-4
_LEAST_REST = 1e-5
_TOSSES = 100
# The weights of the three parts of `teacher_loss`.
_MEAN_WEIGHT, _AROUND_TEACHER_WEIGHT, _AROUND_MEAN_WEIGHT = 8.0, 0.3, 0.7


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


def format_loss(valid_logprobs: Tensor) -> Tensor:
    """`-log P(the next token keeps the confidence line valid)`.

    Args:
        valid_logprobs: [positions, tokens] log-probabilities of the valid tokens, padded with -inf.

    Returns:
        [positions] losses.
    """
    return -valid_logprobs.logsumexp(-1)


def top_k_kl(logprobs: Tensor, target: Tensor) -> Tensor:
    """KL(target || model) over k tokens, with the rest of the vocabulary counted as one more outcome.

    Args:
        logprobs: [positions, k] log-probabilities that the model gives those tokens.
        target: [positions, k] log-probabilities that the starting model gave them.

    Returns:
        [positions] divergences.
    """
    rest, target_rest = ((1 - side.exp().sum(-1)).clamp(min=_LEAST_REST) for side in (logprobs, target))
    return (target.exp() * (target - logprobs)).sum(-1) + target_rest * (target_rest / rest).log()


def binomial_over_levels(centres: Tensor, values: Tensor) -> Tensor:
    """The share of heads in 100 tosses of a biased coin, as a distribution over the nearest levels.

    Its mean and its peak both lie at the coin's bias, even next to 0 and 1, where a normal curve would pile up.

    Args:
        centres: [batch] chances of heads.
        values: [levels] the probability that each level stands for, in rising order.

    Returns:
        [batch, levels] probabilities.
    """
    heads = torch.arange(_TOSSES + 1.0, device=values.device)
    coins = torch.distributions.Binomial(_TOSSES, centres[:, None].clamp(_EPSILON, 1 - _EPSILON), validate_args=False)
    chances = coins.log_prob(heads).softmax(-1)
    # A share that lies halfway between two levels goes to the lower one.
    nearest_level = torch.bucketize(heads / _TOSSES - _EPSILON, (values[1:] + values[:-1]) / 2)
    return chances.new_zeros(len(centres), len(values)).index_add_(1, nearest_level, chances)


def teacher_loss(log_q: Tensor, teacher: Tensor, values: Tensor) -> Tensor:
    """Pull q towards the teacher's estimate. Unlike the Brier score's, this gradient lasts when q is saturated.

    Args:
        log_q: [batch, levels] the model's log-probabilities of the levels.
        teacher: [batch] estimates of how likely each answer is to be right.
        values: [levels] the probability that each level stands for.

    Returns:
        [batch] losses.
    """
    mean = (log_q.exp() * values).sum(-1).clamp(_EPSILON, 1 - _EPSILON)
    # Move the model's average confidence to the teacher's estimate.
    mean_to_teacher = _kl(torch.stack([teacher, 1 - teacher], -1), torch.stack([mean, 1 - mean], -1).log())
    # Keep probability on the levels around that estimate, so that q can't saturate on another one.
    around_teacher = _kl(binomial_over_levels(teacher, values), log_q)
    # Gather q around its own mean, because greedy decoding writes the peak and not the average.
    around_mean = _kl(binomial_over_levels(mean.detach(), values), log_q)
    return _MEAN_WEIGHT * mean_to_teacher + _AROUND_TEACHER_WEIGHT * around_teacher + _AROUND_MEAN_WEIGHT * around_mean


def _kl(target: Tensor, logprobs: Tensor) -> Tensor:
    """KL(target || model) along the last dimension."""
    return (torch.xlogy(target, target) - target * logprobs).sum(-1)
