"""A model's keys and values for tokens that it has already read, so that a later pass can start after them."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor

from conftuner_trl.engine.budgets import pass_tokens
from conftuner_trl.engine.continuing import run_continued
from conftuner_trl.engine.frozen import FrozenStates
from conftuner_trl.engine.packing import SHORTEST_STEM, Packed, PastKeyValues, TokenTree, batches

Tokens = tuple[int, ...]


class KeyValueStore:
    """Sequences with their [tokens, layers, 2, heads, size] keys and values.

    Args:
        budget: the most bytes to keep.
        drops_oldest: whether a full store makes room for a new sequence, or else takes no more.
        layers: those whose outputs are kept too, in rising order. If there are any, the model's last is among them.
        device: where they are kept.
    """

    def __init__(
        self, budget: int, drops_oldest: bool = True, layers: Sequence[int] = (), device: torch.device | str = "cpu"
    ) -> None:
        self.budget, self.drops_oldest, self.layers, self.device = budget, drops_oldest, layers, device
        self.clear()

    def clear(self) -> None:
        """Forget everything."""
        self.used, self.is_full = 0, False
        self._sorted: list[Tokens] = []
        self._entries: dict[Tokens, tuple[Tensor, FrozenStates]] = {}
        self._prefixes: dict[Tokens, Tensor] = {}
        self._prefix_uses: Counter[Tokens] = Counter()

    def add(self, tokens: Sequence[int], prefix: Tensor, rest: FrozenStates) -> None:
        """Keep a sequence, given as the prefix that it shares with others, which is kept once, and the rest."""
        tokens, start = tuple(tokens), tuple(tokens[: len(prefix)])
        size = prefix.nbytes + rest.nbytes
        self.is_full |= not self.drops_oldest and self.used + size > self.budget
        if self.is_full or tokens in self._entries or size > self.budget:
            return
        if start not in self._prefixes:
            self._prefixes[start] = prefix.to(self.device)
            self.used += prefix.nbytes
        self._prefix_uses[start] += 1
        self._entries[tokens] = self._prefixes[start], rest.to(self.device, copy=True)
        insort(self._sorted, tokens)
        self.used += rest.nbytes
        while self.used > self.budget:
            self._drop(next(iter(self._entries)))

    def extend(self, tokens: Sequence[int], key_values: Tensor) -> None:
        """Keep a sequence's keys and values, replacing any stored sequence that is a prefix of it."""
        length, nearest = self._longest(tuple(tokens))
        if length < len(tokens):
            if 0 < length == len(nearest):
                self._drop(nearest)
            self.add(tokens, key_values[:0].clone(), FrozenStates(key_values=key_values))

    def _drop(self, tokens: Tokens) -> None:
        prefix, rest = self._entries.pop(tokens)
        del self._sorted[bisect_left(self._sorted, tokens)]
        self.used -= rest.nbytes
        start = tokens[: len(prefix)]
        self._prefix_uses[start] -= 1
        if not self._prefix_uses[start]:
            del self._prefixes[start], self._prefix_uses[start]
            self.used -= prefix.nbytes

    def known(self, tokens: Sequence[int]) -> int:
        """How many leading tokens of this sequence have their keys and values in the store."""
        return self._longest(tuple(tokens))[0]

    def find(self, tokens: Sequence[int], start: int) -> Tensor | None:
        """The keys and values from token number `start` on, for as many of the tokens as are kept."""
        length, nearest = self._longest(tuple(tokens))
        if length <= start:
            return None
        prefix, rest = self._entries[nearest]
        assert rest.key_values is not None
        in_rest = rest.key_values[max(0, start - len(prefix)) : max(0, length - len(prefix))]
        return in_rest if start >= len(prefix) else torch.cat([prefix[start:length], in_rest])

    def find_states(self, tokens: Sequence[int], start: int) -> FrozenStates:
        """Keys, values and outputs of `layers`, from token `start` on. A shared prefix has no outputs to be found."""
        key_values = self.find(tokens, start)
        if key_values is None or not self.layers:
            return FrozenStates(key_values=key_values)
        prefix, rest = self._entries[self._longest(tuple(tokens))[1]]
        if start < len(prefix) or rest.hidden is None:
            return FrozenStates()
        return FrozenStates(rest.hidden[start - len(prefix) :][: len(key_values)], key_values)

    @torch.no_grad()
    def prefill_stems(self, model: Any, prefix: Tensor, sequences: Sequence[Sequence[int]], **kwargs: Any) -> None:
        """Compute and store each *stem*: a long run, such as a passage, that some sequences share after `prefix`."""
        start, stems = len(prefix), []
        for pair in pairwise(sorted(map(tuple, sequences))):
            stem = tuple(commonprefix(pair))
            if len(stem) - max(start, self.known(stem)) >= SHORTEST_STEM:
                stems.append(stem)
        # Of stems that extend one another, the shortest serves all their sequences.
        roots: list[Tokens] = []
        for stem in sorted(set(stems)):
            if not roots or stem[: len(roots[-1])] != roots[-1]:
                roots.append(stem)
        past, every_layer = PastKeyValues(prefix), range(prefix.shape[1])
        for batch in batches([len(stem) - start for stem in roots], pass_tokens(model)):
            packed = Packed([], [TokenTree(roots[i][start:]) for i in batch], model.device, past, every_layer)
            if (
                self.is_full
                or self.used + packed.tokens.numel() * prefix.shape[1:].numel() * prefix.itemsize > self.budget
            ):
                return
            _, hidden = run_continued(model, packed, [None] * len(batch), self.layers, [[0]] * len(batch), **kwargs)
            parts = packed.recorded.split([len(roots[i]) - start for i in batch])
            for i, outputs, key_values in zip(batch, hidden, parts, strict=True):
                self.add(roots[i], prefix, FrozenStates(outputs, key_values))

    def _longest(self, tokens: Tokens) -> tuple[int, Tokens]:
        """The length of the longest prefix shared with a kept sequence, and that sequence: a sorted neighbour."""
        at = bisect_left(self._sorted, tokens)
        neighbours = self._sorted[max(0, at - 1) : at + 1]
        return max(((len(commonprefix([tokens, other])), other) for other in neighbours), default=(0, ()))
