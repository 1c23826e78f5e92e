"""Choose each row's next token."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor


class Sampler:
    """Row i draws from a stream of its own, set by `seeds[i]`, so its reply doesn't depend on the batch it is in."""

    def __init__(self, temperature: float, top_k: int, seeds: Sequence[str]) -> None:
        self.temperature, self.top_k, self.seeds = temperature, top_k, seeds

    def draw(self, logits: Tensor, rows: Sequence[int], steps: Sequence[int]) -> Tensor:
        """[batch] tokens from [batch, vocabulary] logits. `steps` counts the tokens that each row has so far."""
        if 0 < self.top_k < logits.shape[-1]:
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[:, -1:], -torch.inf)
        below = (logits / self.temperature).softmax(-1).cumsum(-1)
        points = [[1 - random.Random(f"{self.seeds[i]} {step}").random()] for i, step in zip(rows, steps, strict=True)]
        return torch.searchsorted(below, below.new_tensor(points) * below[:, -1:])[:, 0]


def choose(
    logits: Tensor, sampler: Sampler | None, rows: Sequence[int], steps: Sequence[int]
) -> list[tuple[int, float]]:
    """Each row's likeliest or sampled token, and its log-probability. `steps` counts the tokens it has so far."""
    logprobs = logits.float().log_softmax(-1)
    tokens = sampler.draw(logprobs, rows, steps) if sampler else logprobs.argmax(-1)
    return list(zip(tokens.tolist(), logprobs.gather(1, tokens[:, None])[:, 0].tolist(), strict=True))
