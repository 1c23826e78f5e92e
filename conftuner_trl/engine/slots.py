"""A key-value cache in which a row that has finished makes room for another."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from conftuner_trl.engine.attention import KeyValue, forward
from conftuner_trl.engine.frozen import stack_key_values
from conftuner_trl.engine.packing import Packed, PastKeyValues


class SlotCache:
    """The keys and values of rows being decoded, and the layout of one step over them.

    There are `slots` slots, each for `width` tokens after the shared `prefix`. The first `len(lengths)` are in use.
    """

    def __init__(self, prefix: PastKeyValues, slots: int, width: int, device: torch.device) -> None:
        self.prefix, self.slots, self.width, self.device = prefix, slots, width, device
        self.cache: dict[int, KeyValue] = {}
        self.lengths: list[int] = []

    def admit(self, packed: Packed, lengths: list[int]) -> None:
        """Give the next free slots to the rows that `packed` has just prefilled, each after any past of its own."""
        rows = slice(len(self.lengths), len(self.lengths) + len(lengths))
        past = list(packed.past.lengths) or [0] * len(lengths)
        slots = torch.tensor([rows.start + i for i, length in enumerate(lengths) for _ in range(length)])
        places = torch.cat([torch.arange(start, start + length) for start, length in zip(past, lengths, strict=True)])
        for layer, pair in packed.recorded.items():
            if layer not in self.cache:
                key, value = (s.new_zeros(self.slots, s.shape[1], self.width, s.shape[3]) for s in pair)
                self.cache[layer] = key, value
            for side, (store, states) in enumerate(zip(self.cache[layer], pair, strict=True)):
                if packed.past.rows:
                    store[rows, :, : max(past)] = packed.past.rows[layer][side]
                store[slots, :, places] = states[0].transpose(0, 1)
        self.lengths += [start + length for start, length in zip(past, lengths, strict=True)]

    def resize(self, slots: int, width: int) -> None:
        """Change the number of slots and their width, keeping the rows in them."""
        if (slots, width) != (self.slots, self.width):
            growth = 0, 0, 0, width - self.width, 0, 0, 0, slots - self.slots
            for layer, (key, value) in self.cache.items():
                self.cache[layer] = pad(key, growth), pad(value, growth)
            self.slots, self.width = slots, width

    def key_values(self, slot: int) -> Tensor:
        """The [tokens, layers, 2, heads, size] keys and values of one row, after the prefix."""
        used = self.lengths[slot]
        return stack_key_values(
            {n: (k[slot, None, :, :used], v[slot, None, :, :used]) for n, (k, v) in self.cache.items()}, 0
        )

    def keep(self, slots: list[int]) -> list[int]:
        """Free all other slots by moving the last rows into the gaps. Returns the old slot of each row."""
        gaps = sorted(set(range(len(slots))) - set(slots))
        moved = slots[len(slots) - len(gaps) :]
        order = list(range(len(slots)))
        for gap, slot in zip(gaps, moved, strict=True):
            order[gap] = slot
        if gaps:
            used = max(self.lengths[slot] for slot in moved)
            to, source = torch.tensor(gaps, device=self.device), torch.tensor(moved, device=self.device)
            for pair in self.cache.values():
                for store in pair:
                    store[to, :, :used] = store[source, :, :used]
        self.lengths = [self.lengths[slot] for slot in order]
        return order

    def step(self, model: Any, tokens: list[int], **kwargs: Any) -> Tensor:
        """Append one token to each row, and return the [rows, vocabulary] logits of the next."""
        self._ends = torch.tensor(self.lengths, device=self.device)
        self._rows = torch.arange(len(tokens), device=self.device)
        self._used = max(self.lengths) + 1
        positions = self._ends[:, None] + self.prefix.prefix_length
        self._distance = positions - torch.arange(self.prefix.prefix_length + self._used, device=self.device)
        self.lengths = [length + 1 for length in self.lengths]
        return forward(model, self, positions.new_tensor(tokens)[:, None], positions, 1, **kwargs)[:, 0]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """Store this step's keys and values, then attend to the prefix and to each row's own past."""
        rows, heads, _, size = query.shape
        for store, states in zip(self.cache[layer], (key, value), strict=True):
            store[self._rows, :, self._ends] = states[:, :, 0]
        keys, values = (store[:rows, :, : self._used] for store in self.cache[layer])
        # Query heads that share a key head are stacked: [rows, key heads, group, size].
        query = query.reshape(rows, key.shape[1], -1, size) * scale
        scores = query @ keys.mT
        shared = self.prefix.prefix_length
        if shared:  # all rows meet the one copy of the prefix in a single product
            scores = torch.cat([torch.einsum("bhgd,hsd->bhgs", query, self.prefix.prefix[layer][0][0]), scores], -1)
        hidden = (self._distance < 0) | (self._distance >= window) if window else self._distance < 0
        weights = scores.masked_fill_(hidden[:, None, None], -torch.inf).softmax(-1, dtype=torch.float32).to(key.dtype)
        output = weights[..., shared:] @ values
        if shared:
            output += torch.einsum("bhgs,hsd->bhgd", weights[..., :shared], self.prefix.prefix[layer][1][0])
        return output.reshape(rows, 1, heads, -1)
