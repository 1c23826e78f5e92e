"""A scale as tokens: the exact distribution over its levels, however the tokenizer splits them."""

from os.path import commonprefix

import torch
from torch import Tensor

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.prompting.scales import CUE, Scale

Node = tuple[int, ...]


class LevelTree:
    """The tokens of every confidence line, as a tree whose root is the end of the `cue`.

    A node is the tokens written since the cue. At each of the `forks` the model chooses among the tokens that keep
    the line valid, and a level's probability is the product of the choices that spell it. Since `%` is such a
    choice, 1, 10 and 100 are kept apart.

    Unless it is `cued`, the cue is empty: a verifier writes a level straight after each sentence.
    """

    def __init__(self, encoder: ChatEncoder, scale: Scale, cued: bool = True) -> None:
        lines = [encoder.text(CUE + spelling, after="\n") for spelling in scale.spellings]
        self.scale, self.encoder, self.tokenizer = scale, encoder, encoder.tokenizer
        self.cue = list(commonprefix(lines))
        self.paths = [(*line[len(self.cue) :], encoder.tokenizer.eos_token_id) for line in lines]
        if len(set(self.paths)) < len(lines) or not self.cue:
            raise ConfTunerError(f"This tokenizer can't spell the {scale.name} scale. Try confidence_scale 0-9.")
        self.cue = self.cue if cued else []
        self.longest_line = len(self.cue) + max(map(len, self.paths))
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
