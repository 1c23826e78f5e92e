"""A key-value cache in which a row that has finished makes room for another."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from conftuner_trl.engine.attention import as_additive, forward, sdpa


class SlotCache:
    """The keys and values of rows being decoded, and the layout of one step over them.

    Each of `slots` cache slots holds `width` tokens after the shared `prefix`. The first `len(lengths)` are in use.

    To SDPA, a few slots are one sequence: a copy of the prefix, then their first tokens, their second, and so on. The
    longer the prefix, the more slots share a copy, so that the copies never take more room than the slots do.

    Args:
        prefix: the prefix's [tokens, layers, 2, heads, size] keys and values. The cache is on the same device.
        slots: the most rows.
        width: the most tokens in each.
    """

    def __init__(self, prefix: Tensor, slots: int, width: int) -> None:
        self.prefix = prefix
        self.lengths: list[int] = []
        self._lengths: Tensor | None = None  # the same on the device, so that a step uploads nothing
        self._allocate(slots, width)

    def _allocate(self, slots: int, width: int) -> None:
        shared, layers, _, heads, size = self.prefix.shape
        self.slots, self.width = slots, width
        self.sharing = max(1, min(slots, math.ceil(shared / max(1, width))))
        sequences = math.ceil(slots / self.sharing)
        self.cache = self.prefix.new_zeros(layers, 2, sequences, heads, shared + width * self.sharing, size)
        by_token = self.cache.permute(2, 4, 0, 1, 3, 5)
        by_token[:, :shared] = self.prefix
        # A view of the rest as [sequences, sharing, width, layers, 2, heads, size].
        self._by_slot = by_token[:, shared:].unflatten(1, (width, self.sharing)).transpose(1, 2)

    def _slot(self, slot: int) -> Tensor:
        return self._by_slot[slot // self.sharing, slot % self.sharing]

    def admit(self, *parts: Tensor | None) -> None:
        """Give the next free slot to a row, whose [tokens, layers, 2, heads, size] keys and values come in parts."""
        slot, length = self._slot(len(self.lengths)), 0
        for part in parts:
            if part is not None:
                slot[length : length + len(part)].copy_(part)
                length += len(part)
        self.lengths.append(length)
        self._lengths = None

    def resize(self, slots: int, width: int) -> None:
        """Change the number of slots and their width, keeping the rows in them."""
        if (slots, width) != (self.slots, self.width):
            rows, self.lengths = list(map(self.key_values, range(len(self.lengths)))), []
            self._allocate(slots, width)
            for row in rows:
                self.admit(row)

    def key_values(self, slot: int) -> Tensor:
        """A view of the [tokens, layers, 2, heads, size] keys and values of one row, after the prefix."""
        return self._slot(slot)[: self.lengths[slot]]

    def keep(self, slots: list[int]) -> list[int]:
        """Free all other slots by moving the last rows into the gaps. Returns the old slot of each row."""
        gaps = sorted(set(range(len(slots))) - set(slots))
        order = list(range(len(slots)))
        for gap, slot in zip(gaps, slots[len(slots) - len(gaps) :], strict=True):
            order[gap] = slot
            self._slot(gap)[: self.lengths[slot]] = self.key_values(slot)
        self.lengths, self._lengths = [self.lengths[slot] for slot in order], None
        return order

    def step(self, model: Any, tokens: Tensor, **kwargs: Any) -> Tensor:
        """Append one of the [rows] tokens to each row, and return the [rows, vocabulary] logits of the next."""
        device, shared = self.prefix.device, len(self.prefix)
        # The last sequence is filled up with idle slots, whose outputs are dropped.
        self._idle = -len(tokens) % self.sharing
        lengths = torch.tensor(self.lengths, device=device) if self._lengths is None else self._lengths
        self._ends, self._lengths = pad(lengths, (0, self._idle)), lengths + 1
        slots = torch.arange(len(tokens), device=device)
        self._sequences = slots // self.sharing
        self._places = shared + self._ends[: len(tokens)] * self.sharing + slots % self.sharing
        self.lengths = [length + 1 for length in self.lengths]
        self._masks: dict[int | None, Tensor] = {}
        positions = self._ends[: len(tokens), None] + shared
        return forward(model, self, tokens[:, None], positions, 1, **kwargs)[:, 0]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """Store this step's keys and values, then attend to the prefix and to each row's own past."""
        rows, heads, _, size = query.shape
        key_heads = key.shape[1]
        if window not in self._masks:
            self._masks[window] = self._mask(window, heads // key_heads, query.dtype)
        mask, (keys, values) = self._masks[window], self.cache[layer]
        keys[self._sequences, :, self._places] = key[:, :, 0]
        values[self._sequences, :, self._places] = value[:, :, 0]
        used = slice(len(mask)), slice(None), slice(mask.shape[-1])
        # A sequence's queries for one key head are those of each of its slots, from each head that shares that key.
        query = pad(query, (0, 0, 0, 0, 0, 0, 0, self._idle)) if self._idle else query
        query = query.reshape(len(mask), self.sharing, key_heads, -1, size).transpose(1, 2).flatten(2, 3)
        output = sdpa(query, keys[used], values[used], scale, mask)
        return output.unflatten(2, (self.sharing, -1)).transpose(1, 2).reshape(-1, 1, heads, size)[:rows]

    def _mask(self, window: int | None, group: int, dtype: torch.dtype) -> Tensor:
        """The additive [sequences, 1, sharing * group, keys] mask by which a row sees the prefix and its own past."""
        device, shared = self.prefix.device, len(self.prefix)
        place = torch.arange(-shared, max(self.lengths) * self.sharing, device=device)  # negative in the prefix
        slot = torch.arange(len(self._ends), device=device)[:, None]
        distance = self._ends[:, None] - torch.where(place < 0, place, place // self.sharing)
        sees = ((place < 0) | (place % self.sharing == slot % self.sharing)) & (distance >= 0)
        mask = as_additive(sees & (distance < window) if window else sees, dtype)
        return mask.repeat_interleave(group, 0).view(-1, 1, self.sharing * group, len(place))
