"""Choose each row's next token."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper


class Draws(Protocol):
    """A way to choose tokens other than greedily."""

    def draw(self, logits: Tensor, rows: Sequence[int], steps: Sequence[int]) -> Tensor:
        """[batch] tokens from [batch, vocabulary] logits. `steps` counts the tokens that each row has so far."""


@dataclass(frozen=True)
class Sampler:
    """Samples tokens. Row i has its own random stream, set by `seeds[i]`, so its reply doesn't depend on its batch.

    Rows whose prompts end in `drawn` tokens of their replies go on from there in those streams.
    """

    temperature: float
    top_k: int
    seeds: Sequence[str]
    top_p: float = 1.0
    drawn: int = 0

    def draw(self, logits: Tensor, rows: Sequence[int], steps: Sequence[int]) -> Tensor:
        """See `Draws.draw`."""
        scores = (logits - logits.amax(-1, keepdim=True)) / self.temperature
        scores = TopKLogitsWarper(self.top_k)(None, scores) if self.top_k > 0 else scores
        chances = (TopPLogitsWarper(self.top_p)(None, scores) if self.top_p < 1 else scores).softmax(-1)
        below = chances.cumsum(-1)
        streams = (f"{self.seeds[i]} {self.drawn + step}" for i, step in zip(rows, steps, strict=True))
        points = [[1 - random.Random(stream).random()] for stream in streams]
        return torch.searchsorted(below, below.new_tensor(points) * below[:, -1:])[:, 0]


class RowSamplers(dict[int, Sampler]):
    """Maps a row's index to its own `Sampler`, which has one seed. Rows without an entry are decoded greedily."""

    def draw(self, logits: Tensor, rows: Sequence[int], steps: Sequence[int]) -> Tensor:
        """See `Draws.draw`."""
        tokens = logits.argmax(-1)
        for i, (row, step) in enumerate(zip(rows, steps, strict=True)):
            if row in self:
                tokens[i] = self[row].draw(logits[i, None], [0], [step])[0]
        return tokens


def choose(logits: Tensor, sampler: Draws | None, rows: Sequence[int], steps: Sequence[int]) -> tuple[Tensor, Tensor]:
    """[rows] likeliest or sampled tokens, and their log-probabilities. `steps` counts the tokens each has so far."""
    logprobs = logits.float().log_softmax(-1)
    tokens = logprobs.argmax(-1) if sampler is None else sampler.draw(logprobs, rows, steps)
    return tokens, logprobs.gather(1, tokens[:, None])[:, 0]
