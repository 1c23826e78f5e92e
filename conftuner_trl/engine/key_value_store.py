"""A model's keys and values for tokens that it has already read, so that a later pass can start after them."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor

from conftuner_trl.engine.budgets import budget_of
from conftuner_trl.engine.continuing import run_continued
from conftuner_trl.engine.frozen import FrozenStates
from conftuner_trl.engine.packing import SHORTEST_STEM, Packed, PastKeyValues, TokenTree, batches

Tokens = tuple[int, ...]


class KeyValueStore:
    """Sequences with their [tokens, layers, 2, heads, size] keys and values, which stay where they were computed.

    Args:
        budget: the most bytes to keep in main memory. On a card, see `settle`.
        drops_oldest: whether a full store makes room for a new sequence, or else takes no more.
        layers: those whose outputs are kept too, in rising order. If there are any, the model's last is among them.
    """

    def __init__(self, budget: int, drops_oldest: bool = True, layers: Sequence[int] = ()) -> None:
        self.budget, self.drops_oldest, self.layers = budget, drops_oldest, layers
        self.clear()

    def settle(self, model: Any) -> None:
        """Take the store's share of the card that the model is on, if any, unless the store is to keep nothing."""
        self.budget = self.budget and (budget_of(model).store_bytes or self.budget)

    def clear(self) -> None:
        """Forget everything."""
        self.used, self.is_full = 0, False
        self._sorted: list[Tokens] = []
        self._entries: dict[Tokens, tuple[FrozenStates, FrozenStates]] = {}
        self._prefixes: dict[Tokens, FrozenStates] = {}
        self._prefix_uses: Counter[Tokens] = Counter()

    def add(self, tokens: Sequence[int], prefix: FrozenStates, rest: FrozenStates) -> None:
        """Keep a sequence, given as the prefix that it shares with others, which is kept once, and the rest."""
        tokens, start = tuple(tokens), tuple(tokens[: prefix.past_length])
        size = prefix.nbytes + rest.nbytes
        self.is_full |= not self.drops_oldest and self.used + size > self.budget
        if self.is_full or tokens in self._entries or size > self.budget:
            return
        if start not in self._prefixes:
            self._prefixes[start] = prefix
            self.used += prefix.nbytes
        self._prefix_uses[start] += 1
        self._entries[tokens] = self._prefixes[start], rest.to(copy=True)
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
            self.add(tokens, FrozenStates(), FrozenStates(key_values=key_values))

    def _drop(self, tokens: Tokens) -> None:
        prefix, rest = self._entries.pop(tokens)
        del self._sorted[bisect_left(self._sorted, tokens)]
        self.used -= rest.nbytes
        start = tokens[: prefix.past_length]
        self._prefix_uses[start] -= 1
        if not self._prefix_uses[start]:
            del self._prefixes[start], self._prefix_uses[start]
            self.used -= prefix.nbytes

    def known(self, tokens: Sequence[int]) -> int:
        """How many leading tokens of this sequence have their keys and values in the store."""
        return self._longest(tuple(tokens))[0]

    def find(self, tokens: Sequence[int], start: int) -> Tensor | None:
        """The keys and values from token number `start` on, for as many of the tokens as are kept."""
        return self.find_states(tokens, start, ()).key_values

    def find_states(self, tokens: Sequence[int], start: int, layers: Sequence[int]) -> FrozenStates:
        """As `find`, with the outputs of those `layers`. Nothing is found unless they were kept too."""
        length, nearest = self._longest(tuple(tokens))
        if length <= start or not set(layers) <= set(self.layers):
            return FrozenStates()
        prefix, rest = self._entries[nearest]
        shared = prefix.past_length
        pieces = [(prefix, slice(start, length))] * (start < shared)
        pieces += [(rest, slice(max(0, start - shared), length - shared))] * (length > shared)
        key_values = _joined([part.key_values[span] for part, span in pieces if part.key_values is not None])
        if not layers:
            return FrozenStates(key_values=key_values)
        outputs = [part.hidden[span] for part, span in pieces if part.hidden is not None]
        if len(outputs) < len(pieces):
            return FrozenStates()
        hidden = _joined(outputs)
        if len(layers) < len(self.layers):
            hidden = hidden[:, [self.layers.index(layer) for layer in layers]]
        return FrozenStates(hidden, key_values)

    @torch.no_grad()
    def prefill_stems(
        self, model: Any, prefix: FrozenStates, sequences: Sequence[Sequence[int]], **kwargs: Any
    ) -> None:
        """Compute and store each *stem*: a long run, such as a passage, that some sequences share after `prefix`."""
        assert prefix.key_values is not None
        start, stems, shape = prefix.past_length, [], prefix.key_values.shape
        token_bytes = shape[1:].numel() * prefix.key_values.itemsize
        for pair in pairwise(sorted(map(tuple, sequences))):
            stem = tuple(commonprefix(pair))
            if len(stem) - max(start, self.known(stem)) >= SHORTEST_STEM:
                stems.append(stem)
        # Of stems that extend one another, the shortest serves all their sequences.
        roots: list[Tokens] = []
        for stem in sorted(set(stems)):
            if not roots or stem[: len(roots[-1])] != roots[-1]:
                roots.append(stem)
        past, every_layer = PastKeyValues(prefix.key_values), range(shape[1])
        for batch in batches([len(stem) - start for stem in roots], budget_of(model).prefill_tokens):
            packed = Packed([], [TokenTree(roots[i][start:]) for i in batch], model.device, past, every_layer)
            if self.is_full or self.used + packed.tokens.numel() * token_bytes > self.budget:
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


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
