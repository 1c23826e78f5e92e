"""Pack a batch into one sequence without padding: the shared prefix once, then each row's own tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from conftuner_trl.engine.attention import KeyValue, forward

# How many new tokens a pass without gradients takes at once.
PREFILL_TOKENS = 1_024
# Every batch has a shape of its own, and cuDNN's attention would make a new plan for each.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class TokenTree:
    """A run of tokens, then `branches`: (token, parent) pairs that form a tree hanging from its last token.

    A parent is an index into `branches`, or -1 for the last token of the run.
    """

    tokens: Sequence[int]
    branches: Sequence[tuple[int, int]] = ()

    def __len__(self) -> int:
        return len(self.tokens) + len(self.branches)

    def after(self, count: int) -> "TokenTree":
        """The tree without its first `count` tokens."""
        return TokenTree(self.tokens[count:], self.branches)

    def flat(self) -> list[int]:
        """The run's tokens, then the branches'."""
        return [*self.tokens, *(token for token, _ in self.branches)]

    def visibility(self) -> Tensor:
        """[tokens, tokens]: whether each token sees each other one."""
        sees = torch.ones(len(self), len(self), dtype=torch.bool).tril()
        run = len(self.tokens)
        for i, (_, parent) in enumerate(self.branches):
            sees[run + i] = sees[run + parent]
            sees[run + i, run + i] = True
        return sees


def shared_length(sequences: Sequence[Sequence[int]]) -> int:
    """How many leading tokens all sequences share, leaving each at least one of its own."""
    return len(commonprefix([list(sequence[:-1]) for sequence in sequences]))


def batches(lengths: Sequence[int], tokens: int) -> Iterator[list[int]]:
    """Indices grouped by similar length, longest first, with about `tokens` tokens in each group."""
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__)
    while waiting:
        size = max(1, tokens // max(1, lengths[waiting[-1]]))
        yield [waiting.pop() for _ in range(min(size, len(waiting)))]


@dataclass
class PastKeyValues:
    """Keys and values computed earlier, by layer: the prefix's [1, heads, tokens, size], and each row's, padded."""

    prefix_length: int = 0
    prefix: dict[int, KeyValue] = field(default_factory=dict)
    lengths: Sequence[int] = ()
    rows: dict[int, KeyValue] = field(default_factory=dict)


class Packed:
    """The layout of a packed batch. Its prefix is either given as tokens or already in `past`.

    With `record`, each layer's keys and values are left in `recorded`.
    """

    def __init__(
        self,
        prefix: Sequence[int],
        rows: Sequence[TokenTree],
        device: torch.device,
        past: PastKeyValues | None = None,
        record: bool = False,
    ) -> None:
        self.past = past or PastKeyValues()
        self.shared = len(prefix)
        self.record = record
        self.recorded: dict[int, KeyValue] = {}
        self.starts = list(accumulate(map(len, rows), initial=self.shared))
        self.tokens = torch.tensor([[*prefix, *(token for row in rows for token in row.flat())]], device=device)

        prefix_length = self.shared + self.past.prefix_length
        past_lengths = torch.tensor(self.past.lengths or [0] * len(rows))
        width, past_width = max(map(len, rows)), int(past_lengths.max())
        # [rows, width, width]: which of its own row's tokens each token sees. Padding sees itself.
        own = torch.eye(width, dtype=torch.bool).repeat(len(rows), 1, 1)
        for i, row in enumerate(rows):
            own[i, : len(row), : len(row)] = row.visibility()
        real = torch.arange(width) < torch.tensor([len(row) for row in rows])[:, None]
        positions = own.sum(-1) - 1 + prefix_length + past_lengths[:, None]
        # [rows, width, earlier]: every token sees the prefix and its own row's past.
        earlier = torch.arange(prefix_length + past_width).expand(len(rows), -1)
        sees_earlier = (earlier < prefix_length + past_lengths[:, None])[:, None].expand(-1, width, -1)

        self.positions = torch.cat([torch.arange(self.shared), positions[real]])[None].to(device)
        self._query_positions = positions.to(device)
        self._key_positions = torch.cat([earlier, positions], 1).to(device)
        self._sees = torch.cat([sees_earlier, own], -1).to(device)
        self._masks: dict[int | None, Tensor] = {}
        spans = [torch.arange(start, end) for start, end in zip(self.starts, self.starts[1:], strict=False)]
        self._to_padded = pad_sequence(spans, batch_first=True).to(device)
        self._to_packed = real.flatten().nonzero()[:, 0].to(device)

    def run(self, model: Any, keep: Sequence[Sequence[int]], **kwargs: Any) -> Tensor:
        """[kept, vocabulary] logits. `keep` lists, for each row, indices into that row."""
        return forward(model, self, self.tokens, self.positions, self._locate(keep), **kwargs)[0]

    def pick(self, states: Tensor, keep: Sequence[Sequence[int]]) -> Tensor:
        """[kept, size] of a layer's hidden states."""
        return states[0, self._locate(keep)]

    def _locate(self, keep: Sequence[Sequence[int]]) -> Tensor:
        starts = self.starts[:-1]
        return self.tokens.new_tensor([start + i for start, indices in zip(starts, keep, strict=True) for i in indices])

    def pad(self, states: Tensor) -> Tensor:
        """Packed [1, heads, tokens, size] states as [rows, heads, width, size]."""
        rows = states[0].transpose(0, 1).index_select(0, self._to_padded.flatten())
        return rows.unflatten(0, self._to_padded.shape).transpose(1, 2)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """Each token attends to the prefix, to its own row's past, and to its ancestors in the row's tree."""
        if self.record:
            self.recorded[layer] = key, value
        arguments = layer, query, key, value, scale, window
        if torch.is_grad_enabled():
            # Each row gets a copy of the prefix's keys and values. They are made again in the backward pass, not kept.
            return checkpoint(self._attend, *arguments, use_reentrant=False, preserve_rng_state=False)
        return self._attend(*arguments)

    def _attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        keys, values = (self._with_earlier(layer, side, states) for side, states in enumerate((key, value)))
        padded = self.pad(query)
        rows, heads, width, size = padded.shape
        # Query heads that share a key head are stacked as extra queries, so the keys need no repeating.
        groups = heads // key.shape[1]
        stacked = padded.reshape(rows, -1, groups * width, size)
        mask = self._mask(window, groups, query.dtype)
        with sdpa_kernel(_KERNELS):
            output = scaled_dot_product_attention(stacked, keys, values, attn_mask=mask, scale=scale)
        output = output.reshape(rows, heads, width, -1).transpose(1, 2).flatten(0, 1).index_select(0, self._to_packed)
        if self.shared:
            output = torch.cat([self._attend_prefix(query, key, value, scale, window), output])
        return output[None]

    def _with_earlier(self, layer: int, side: int, states: Tensor) -> Tensor:
        prefix = self.past.prefix[layer][side] if self.past.prefix else states[:, :, : self.shared]
        past = [self.past.rows[layer][side]] if self.past.rows else []
        return torch.cat([prefix.expand(len(self._sees), -1, -1, -1), *past, self.pad(states)], 2).to(states.dtype)

    def _mask(self, window: int | None, groups: int, dtype: torch.dtype) -> Tensor:
        if window not in self._masks:
            sees = self._sees
            if window:
                sees = sees & (self._query_positions[:, :, None] - self._key_positions[:, None] < window)
            mask = torch.zeros_like(sees, dtype=dtype).masked_fill_(~sees, -torch.inf)
            self._masks[window] = mask.repeat(1, groups, 1)[:, None]
        return self._masks[window]

    def _attend_prefix(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        mask = None
        if window and window < self.shared:
            mask = query.new_ones(self.shared, self.shared, dtype=torch.bool).tril().triu(1 - window)
        query, key, value = (states[:, :, : self.shared] for states in (query, key, value))
        with sdpa_kernel(_KERNELS):
            output = scaled_dot_product_attention(
                query, key, value, attn_mask=mask, is_causal=mask is None, scale=scale, enable_gqa=True
            )
        return output[0].transpose(0, 1)
