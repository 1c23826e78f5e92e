"""Attention over a packed batch, as a few calls of SDPA. No mask or product grows with the square of a row's length.

A *block* is a stretch of the packed tokens, with all that they may attend to. Short rows share a block, under a mask
that keeps them apart. A long row is plainly causal, which needs no mask and so allows flash attention. Where it isn't,
because of a sliding window or a longer past, it is cut into blocks.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from conftuner_trl.engine.attention import as_additive, sdpa

# The tokens in a block. A CPU pays for each product that is masked away, and an accelerator for each call.
CPU_BLOCK, ACCELERATOR_BLOCK = 128, 2048
# Each block copies the prefix, so with a long one the blocks grow up to this size.
_BLOCK_AFTER_LONG_PREFIX = 512
# Up to this many entries in all, masks are kept between layers and each block's keys until the backward pass.
KEPT_MASK_ENTRIES = 2**23


@dataclass(frozen=True)
class Span:
    """The tokens of one row of a packed batch, or of the prefix that the rows share.

    Attributes:
        parents: for each new token, the index of the one that it follows, or -1.
        run: how many of the first tokens simply follow one another.
        past: how many earlier tokens have keys and values already.
        stands_apart: whether it is a row that doesn't follow the prefix.
    """

    parents: list[int]
    run: int
    past: int
    stands_apart: bool = False


@dataclass
class _Block:
    """The packed tokens `queries` attend to the stored `pasts`, by their spans' numbers, and to the packed `keys`."""

    queries: slice
    pasts: list[int]
    keys: list[slice]
    is_causal: bool = False
    mask: Tensor | None = field(default=None, repr=False)


class Blocks:
    """The blocks of one batch. `positions` holds each packed token's position in its own sequence."""

    def __init__(self, prefix: Span, rows: Sequence[Span], device: torch.device) -> None:
        self.spans = [prefix, *rows]
        self.starts = list(accumulate((len(span.parents) for span in self.spans), initial=0))
        self.shared = prefix.past + prefix.run
        smallest = CPU_BLOCK if device.type == "cpu" else ACCELERATOR_BLOCK
        self.size = max(smallest, min(self.shared, _BLOCK_AFTER_LONG_PREFIX))
        # Number the tokens depth first. One then sees another if its number lies in the other's range: from that
        # token's own number to the end of its descendants. Each label is such a range, and a position.
        total = self.starts[-1]
        new = [(i, total, prefix.past + i) for i in range(prefix.run)]
        stored = [(0, total, i) for i in range(prefix.past)]
        for span, start, end in zip(rows, self.starts[1:], self.starts[2:], strict=False):
            first = 0 if span.stands_apart else self.shared
            new += _labels(span.parents, start, first + span.past)
            stored += ((start, end, first + i) for i in range(span.past))
        labels = torch.tensor(new + stored, device=device)
        self._labels, *self._past_labels = labels.split([total, *(span.past for span in self.spans)])
        self.positions = self._labels[:, 2]
        self._by_window: dict[int | None, tuple[list[_Block], bool]] = {}

    def attend(
        self, query: Tensor, new: Tensor, pasts: Sequence[Tensor | None], scale: float, window: int | None
    ) -> Tensor:
        """One layer's [tokens, heads, size] output.

        Args:
            query: [heads, tokens, size].
            new: [tokens, 2, key heads, size] keys and values of the packed tokens.
            pasts: the keys and values, in that shape, that each span has from an earlier pass.
            scale: what the scores are multiplied by.
            window: how far back a token sees, if the layer has a sliding window.
        """
        if window not in self._by_window:
            blocks = list(self._cut(window))
            entries = sum(self._key_count(b) * max(self.size, b.queries.stop - b.queries.start) for b in blocks)
            self._by_window[window] = blocks, entries <= KEPT_MASK_ENTRIES
        blocks, are_small = self._by_window[window]

        def attend_block(block: _Block, query: Tensor, new: Tensor) -> Tensor:
            parts = [*(past.to(new.dtype) for i in block.pasts if (past := pasts[i]) is not None)]
            parts += (new[keys] for keys in block.keys)
            # The query heads that share a key head become the heads of a batch of key heads, so no key is repeated.
            query = query.unflatten(0, (new.shape[2], -1))
            joined = (parts[0] if len(parts) == 1 else torch.cat(parts)).permute(1, 2, 0, 3)
            key, value = joined[:, :, None].expand(-1, -1, query.shape[1], -1, -1)
            if block.is_causal:  # SDPA lines the first query up with the first key, so the earlier keys get blank ones
                earlier = key.shape[2] - query.shape[2]
                query = pad(query, (0, 0, earlier, 0)) if earlier else query
                return sdpa(query, key, value, scale, None)[:, :, earlier:].permute(2, 0, 1, 3)
            mask = self._mask(block, window, query.dtype) if block.mask is None else block.mask
            block.mask = mask if are_small else None
            return sdpa(query, key, value, scale, mask).permute(2, 0, 1, 3)

        outputs = []
        queries = query.split([block.queries.stop - block.queries.start for block in blocks], 1)
        for block, own in zip(blocks, queries, strict=True):
            if torch.is_grad_enabled() and not are_small and not block.is_causal:
                outputs.append(checkpoint(attend_block, block, own, new, use_reentrant=False, preserve_rng_state=False))
            else:
                outputs.append(attend_block(block, own, new))
        return torch.cat(outputs).flatten(1, 2)

    def _cut(self, window: int | None) -> Iterator[_Block]:
        """The blocks, in the order of their tokens."""
        yield from self._cut_long(0, window)
        waiting: list[int] = []
        used = 0
        for number, span in enumerate(self.spans[1:], 1):
            needs = len(span.parents) + span.past
            if waiting and (used + needs > self.size or span.stands_apart != self.spans[waiting[0]].stands_apart):
                yield self._block(waiting, self.starts[waiting[0]], self.starts[number])
                waiting, used = [], 0
            if needs > self.size:
                yield from self._cut_long(number, window)
            else:
                waiting, used = [*waiting, number], used + needs
        if waiting:
            yield self._block(waiting, self.starts[waiting[0]], self.starts[-1])

    def _cut_long(self, number: int, window: int | None) -> Iterator[_Block]:
        span, start, end = self.spans[number], self.starts[number], self.starts[number + 1]
        earlier = span.past + (self.shared if number and not span.stands_apart else 0)
        if span.run > max(earlier, self.size) and earlier + span.run <= (window or earlier + span.run):
            yield self._block([number], start, start + span.run, is_causal=True)
            start += span.run
        step = max(self.size, _BLOCK_AFTER_LONG_PREFIX)
        yield from (self._block([number], first, min(first + step, end)) for first in range(start, end, step))

    def _block(self, spans: list[int], start: int, stop: int, is_causal: bool = False) -> _Block:
        follows = spans[0] and not self.spans[spans[0]].stands_apart
        prefix = [slice(0, self.starts[1])] if follows and self.starts[1] else []
        pasts = [number for number in ([0, *spans] if follows else spans) if self.spans[number].past]
        return _Block(slice(start, stop), pasts, [*prefix, slice(self.starts[spans[0]], stop)], is_causal)

    def _key_count(self, block: _Block) -> int:
        return sum(self.spans[i].past for i in block.pasts) + sum(keys.stop - keys.start for keys in block.keys)

    def _mask(self, block: _Block, window: int | None, dtype: torch.dtype) -> Tensor:
        """A block's additive [queries, keys] attention mask, built on the model's device."""
        keys = [*(self._past_labels[i] for i in block.pasts), *(self._labels[keys] for keys in block.keys)]
        first, end, key_position = torch.cat(keys).T.contiguous()
        number, _, position = self._labels[block.queries].T[:, :, None]
        sees = (first <= number) & (number < end)
        return as_additive(sees & (key_position > position - window) if window else sees, dtype)


def _labels(parents: list[int], first_number: int, first_position: int) -> list[tuple[int, int, int]]:
    """Each token's number, the number after its last descendant's, and its position. A parent precedes its children."""
    sizes = [1] * (len(parents) + 1)  # in these lists, the last entry stands for the parent -1
    for token in reversed(range(len(parents))):
        sizes[parents[token]] += sizes[token]
    next_number, next_position = [first_number] * len(sizes), [first_position] * len(sizes)
    labels = []
    for token, parent in enumerate(parents):
        number, position = next_number[parent], next_position[parent]
        labels.append((number, number + sizes[token], position))
        next_number[parent] += sizes[token]
        next_number[token], next_position[token] = number + 1, position + 1
    return labels
