"""A scale as tokens: the exact distribution over its levels, however the tokenizer splits them."""

from os.path import commonprefix
from typing import TypedDict

import torch
from torch import Tensor

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.prompting.scales import CUE, Scale

Node = tuple[int, ...]


class Levels(TypedDict):
    """For each confidence of a row, the level that greedy decoding among valid tokens writes, and the mean level."""

    stated: list[float]
    mean: list[float]


class LevelTree:
    """The tokens of every confidence line, as a tree whose root is the end of the `cue`.

    A node is the tokens written since the cue. At each of the `forks` the model chooses among the tokens that keep
    the line valid, and a level's probability is the product of the choices that spell it. Since `%` is such a
    choice, 1, 10 and 100 are kept apart.

    Attributes:
        first_stated: the index of a row's first confidence that the model states. A verifier skips the whole reply's.
    """

    first_stated = 0

    def __init__(self, encoder: ChatEncoder, scale: Scale) -> None:
        lines = [encoder.text(CUE + spelling, after="\n") for spelling in scale.spellings]
        self.scale, self.encoder, self.tokenizer = scale, encoder, encoder.tokenizer
        self.cue = list(commonprefix(lines))
        self.paths = [(*line[len(self.cue) :], encoder.tokenizer.eos_token_id) for line in lines]
        if len(set(self.paths)) < len(lines) or not self.cue:
            raise ConfTunerError(f"This tokenizer can't spell the {scale.name} scale. Try confidence_scale 0-9.")
        self.children: dict[Node, list[int]] = {}
        for path in self.paths:
            for depth, token in enumerate(path):
                if token not in self.children.setdefault(path[:depth], []):
                    self.children[path[:depth]].append(token)
        self.forks = [node for node, tokens in self.children.items() if len(tokens) > 1]
        self.width = max(map(len, self.children.values()))
        self._choices = torch.zeros(len(self.forks), self.width, len(self.paths), dtype=torch.bool)
        for level, path in enumerate(self.paths):
            for i, fork in enumerate(self.forks):
                if path[: len(fork)] == fork:
                    self._choices[i, self.children[fork].index(path[len(fork)]), level] = True

    @property
    def longest_line(self) -> int:
        """The most tokens that the cue and a level take."""
        return len(self.cue) + max(map(len, self.paths))

    def nodes(self, spelled_level: int | None = None) -> list[Node]:
        """The nodes to run: the forks in order, then what leads to them and the whole spelling of one level."""
        ends = self.forks if spelled_level is None else [*self.forks, self.paths[spelled_level][:-1]]
        return list(dict.fromkeys([*self.forks, *(end[:depth] for end in ends for depth in range(len(end) + 1))]))

    def children_logits(self, logits: Tensor) -> Tensor:
        """[batch, forks, width] logits of each fork's children, from [batch, forks, vocabulary] logits."""
        children = [self.children[fork] + [0] * (self.width - len(self.children[fork])) for fork in self.forks]
        return logits.gather(2, torch.tensor(children, device=logits.device).expand(len(logits), -1, -1)).float()

    def log_q(self, logits: Tensor) -> Tensor:
        """[batch, levels] log-probabilities, from the [batch, forks, width] logits of each fork's children."""
        choices = self._choices.to(logits.device)
        valid = choices.any(-1)
        local = logits.masked_fill(~valid, -torch.inf).log_softmax(-1).masked_fill(~valid, 0.0)
        return local.flatten(1) @ choices.flatten(0, 1).to(local.dtype)

    def greedy(self, logits: Tensor) -> Tensor:
        """[batch] levels written by taking the likeliest valid token at each fork."""
        choices = self._choices.to(logits.device)
        best = logits.masked_fill(~choices.any(-1), -torch.inf).argmax(-1)
        taken = choices[torch.arange(len(self.forks), device=logits.device), best]
        return (taken | ~choices.any(1)).all(1).int().argmax(-1)

    def read(self, logits: Tensor) -> Levels:
        """One row's levels, from the [confidences, forks, width] logits of each fork's children."""
        means = self.log_q(logits.float()).exp().cpu() @ torch.tensor(self.scale.values)
        return {"stated": [self.scale.values[i] for i in self.greedy(logits).tolist()], "mean": means.tolist()}
