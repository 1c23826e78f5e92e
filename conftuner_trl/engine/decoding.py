"""Generate many replies at once. A finished row leaves the batch, and a waiting one takes its place."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from conftuner_trl.engine.attention import without_cudnn
from conftuner_trl.engine.budgets import budget_of
from conftuner_trl.engine.continuing import run_continued
from conftuner_trl.engine.frozen import FrozenStates, prefill
from conftuner_trl.engine.key_value_store import KeyValueStore
from conftuner_trl.engine.layers import decoder_layers, outputs_of, plain_linears, weights_first
from conftuner_trl.engine.packing import Packed, PastKeyValues, TokenTree, shared_prefix
from conftuner_trl.engine.sampling import Draws, choose
from conftuner_trl.engine.slots import SlotCache
from conftuner_trl.engine.transfers import HOST, to_host

# Waiting rows are admitted once the share of cache slots in use has fallen to this, since prefill is faster in bulk.
_REFILL_AT = 0.75
# An accelerator makes this many passes before the host waits for their tokens. A row that ends meanwhile runs on.
_PASSES_BETWEEN_READS = 8


@dataclass
class Continuation:
    """The tokens generated for prompt number `index`, stop token included, and their log-probabilities."""

    index: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


@dataclass
class _Row:
    """A `prompt` to prefill, any tokens `to_feed` one at a time after it, and the `width` of cache that it may need."""

    prompt: Sequence[int]
    to_feed: list[int]
    width: int
    output: Continuation
    chosen: int = 0  # how many tokens it has, with those that the host hasn't read yet
    hidden: list[Tensor] = field(default_factory=list)  # the outputs that the store keeps, from each pass


class ContinuousBatch:
    """The rows that are `waiting` and `active`, and the two kinds of pass that move them on.

    Args:
        model: one that has passed `enable_layouts`.
        prefix: the tokens that every prompt starts with.
        batch_size: the most rows that are active at once.
        invocation_length: an activated LoRA acts on this many last tokens of each prompt, and on what follows.
        sampler: by default, decoding is greedy.
        store: for this model alone. It is read for prefixes that prompts share, and given each finished row.
    """

    def __init__(
        self,
        model: Any,
        prefix: Sequence[int],
        batch_size: int,
        invocation_length: int = 0,
        sampler: Draws | None = None,
        store: KeyValueStore | None = None,
    ) -> None:
        self.model, self.batch_size, self.sampler = model, batch_size, sampler
        self.invocation_length, self.store = invocation_length, store
        self._layers, self._linears = list(decoder_layers(model)), plain_linears(model)
        if store:
            store.settle(model)
        self.prefix = prefill(model, prefix, self._kept_layers, **self._adapter_on_last([0]))
        assert self.prefix.key_values is not None
        self.shared = self.prefix.key_values
        # Long rows shrink the batch, so that memory depends on these counts and not on the data.
        self.cached_tokens, self.pass_tokens = budget_of(model).cached_tokens, budget_of(model).prefill_tokens
        self.waiting: deque[_Row] = deque()
        self.active: list[_Row] = []
        self.cache = SlotCache(self.shared, 0, 0)
        self._next_tokens = torch.zeros(0, dtype=torch.long, device=self.shared.device)  # for each active row
        self._unread: list[tuple[list[_Row | None], Tensor, Tensor]] = []

    def add(self, index: int, prompt: Sequence[int], max_new_tokens: int) -> None:
        """Queue a prompt for decoding. `index` identifies its `Continuation`."""
        # An activated LoRA is off in prefill and on in decoding steps, so its invocation is fed step by step.
        end = len(prompt) - self.invocation_length
        width = len(prompt) - len(self.shared) + max_new_tokens
        self.waiting.append(_Row(prompt[:end], list(prompt[end:]), width, Continuation(index)))

    @torch.no_grad()
    def advance(self, passes: int = 1) -> list[Continuation]:
        """Prefill waiting rows if it is time to, or else decode one token. Returns each active row's output so far.

        Any more `passes` decode a token each, as far as the cache has room, before the tokens are read.
        """
        if not self.active:
            width = self.waiting[0].width
            room = self.cached_tokens // (width + min(width, len(self.shared)))  # with the copies of the prefix
            self.cache.resize(0, 0)  # the old cache is freed before the new one is made
            self.cache.resize(max(1, min(self.batch_size, len(self.waiting), room)), width)
        if self.waiting and self._admits():
            while rows := self._next_rows():
                self._prefill(rows)
        else:
            self._step()
        for _ in range(min(passes - 1, self.cache.width - 1 - max(self.cache.lengths, default=self.cache.width))):
            self._step()
        self._read()
        return [row.output for row in self.active]

    def remove(self, indices: Collection[int]) -> None:
        """Drop these active rows, whose keys and values go to the store."""
        if not indices:
            return
        for slot, row in enumerate(self.active):
            if self.store and not self.store.is_full and row.output.index in indices:
                tokens = [*row.prompt, *row.output.tokens[:-1]]
                own = slice(len(tokens) - len(self.shared))
                states = FrozenStates(
                    torch.cat(row.hidden)[own] if row.hidden else None,
                    self.cache.key_values(slot)[own].clone(memory_format=torch.contiguous_format),
                )
                self.store.add(tokens, self.prefix, states)
        order = self.cache.keep([slot for slot, row in enumerate(self.active) if row.output.index not in indices])
        self.active, self._next_tokens = [self.active[slot] for slot in order], self._next_tokens[order]

    @property
    def _kept_layers(self) -> Sequence[int]:
        return self.store.layers if self.store and not self.store.is_full else ()

    def _admits(self) -> bool:
        """Whether to prefill now. Rows must have been added longest first."""
        # Once much shorter rows are next, let the batch drain, so that it can be rebuilt with more cache slots.
        draining = self.cache.slots < self.batch_size and self.waiting[0].width < self.cache.width // 2
        return len(self.active) <= self.cache.slots * _REFILL_AT and not draining

    def _next_rows(self) -> list[_Row]:
        """The waiting rows that fit in the cache and in one pass."""
        rows: list[_Row] = []
        longest = 0
        while self.waiting and len(self.active) + len(rows) < self.cache.slots:
            longest = max(longest, len(self.waiting[0].prompt) - len(self.shared))
            if self.waiting[0].width > self.cache.width or (rows and longest * (len(rows) + 1) > self.pass_tokens):
                break
            rows.append(self.waiting.popleft())
        return rows

    def _prefill(self, new: list[_Row]) -> None:
        start = len(self.shared)
        store, layers = self.store, self._kept_layers
        stored = [store.find_states(row.prompt[:-1], start, layers) if store else FrozenStates() for row in new]
        rows = [TokenTree(row.prompt[start + past.past_length :]) for row, past in zip(new, stored, strict=True)]
        past = PastKeyValues(self.shared, [states.key_values for states in stored])
        packed = Packed([], rows, self.model.device, past, range(len(self._layers)))
        earlier, last = [states.hidden for states in stored], [[len(row) - 1] for row in rows]
        adapter_off = self._adapter_on_last([0])
        logits, hidden = run_continued(self.model, packed, earlier, layers, last, **adapter_off)
        for row, states in zip(new, hidden, strict=True):
            row.hidden = [] if states is None else [states]
        self._next_tokens = torch.cat([self._next_tokens, self._choose(new, logits)])
        for parts in zip(past.rows, packed.recorded.split(list(map(len, rows))), strict=True):
            self.cache.admit(*parts)
        self.active += new

    def _step(self) -> None:
        tokens = self._next_tokens
        with outputs_of(self._layers, self._kept_layers) as outputs, weights_first(self._linears, len(tokens)):
            logits = self.cache.step(self.model, tokens, **self._adapter_on_last([1] * len(tokens)))
        if outputs:
            hidden = torch.stack([outputs[layer] for layer in self._kept_layers], 2)
            for row, states in zip(self.active, hidden, strict=True):
                row.hidden.append(states)
        self._next_tokens = self._choose(self.active, logits)

    def _choose(self, rows: list[_Row], logits: Tensor) -> Tensor:
        """The [rows] tokens to feed next: chosen from the [rows, vocabulary] logits, or from a row's `to_feed`."""
        tokens, logprobs = choose(logits, self.sampler, [row.output.index for row in rows], [r.chosen for r in rows])
        self._unread.append(([None if row.to_feed else row for row in rows], tokens, logprobs))
        for row in rows:
            row.chosen += not row.to_feed
        if not any(row.to_feed for row in rows):
            return tokens
        given = tokens.new_tensor([row.to_feed.pop(0) if row.to_feed else -1 for row in rows])
        return torch.where(given < 0, tokens, given)

    def _read(self) -> None:
        """Bring the tokens that were chosen since the last read into their rows' outputs."""
        if self._unread:
            rows, tokens, logprobs = zip(*self._unread, strict=True)
            self._unread, read = [], to_host(torch.cat(tokens), torch.cat(logprobs))
            for row, token, logprob in zip(chain(*rows), read[0].tolist(), read[1].tolist(), strict=True):
                if row:
                    row.output.tokens.append(token)
                    row.output.logprobs.append(logprob)

    def _adapter_on_last(self, counts: list[int]) -> dict[str, Any]:
        return {"alora_offsets": counts} if self.invocation_length else {}


@torch.no_grad()
def decode(
    model: Any,
    prompts: Sequence[Sequence[int]],
    stop: Collection[int],
    max_new_tokens: int,
    batch_size: int,
    invocation_length: int = 0,
    sampler: Draws | None = None,
    store: KeyValueStore | None = None,
) -> Iterator[Continuation]:
    """Yield each prompt's continuation as it finishes. See `ContinuousBatch` for the arguments."""
    prefilled = [prompt[: len(prompt) - invocation_length] for prompt in prompts]
    batch = ContinuousBatch(model, shared_prefix(prefilled), batch_size, invocation_length, sampler, store)
    if store:
        store.prefill_stems(model, batch.prefix, [prompt[:-1] for prompt in prefilled])
    for i in sorted(range(len(prompts)), key=lambda i: (len(prompts[i]), i), reverse=True):
        batch.add(i, prompts[i], max_new_tokens)
    passes = 1 if model.device == HOST else _PASSES_BETWEEN_READS
    while batch.waiting or batch.active:
        finished = [row for row in batch.advance(passes) if _trim_if_ended(row, stop, max_new_tokens, passes)]
        batch.remove({row.index for row in finished})
        yield from finished


def _trim_if_ended(row: Continuation, stop: Collection[int], limit: int, new: int) -> bool:
    """Whether the row has met its limit, or a stop token among its last `new` ones. Any tokens after that are cut."""
    recent = range(max(0, len(row.tokens) - new), min(len(row.tokens), limit))
    end = next((i + 1 for i in recent if row.tokens[i] in stop), limit)
    del row.tokens[end:], row.logprobs[end:]
    return len(row.tokens) == end


@torch.no_grad()
def decode_padded(
    model: Any,
    prompts: Sequence[Sequence[int]],
    stop: Collection[int],
    max_new_tokens: int,
    batch_size: int,
    invocation_length: int = 0,
    sampler: Draws | None = None,
) -> Iterator[Continuation]:
    """Yield each prompt's continuation as `decode` does, but by transformers' `generate`, for any architecture."""
    waiting = sorted(range(len(prompts)), key=lambda i: len(prompts[i]))
    room = budget_of(model).cached_tokens
    while waiting:
        width = len(prompts[waiting[-1]])
        size = max(1, min(batch_size, len(waiting), room // (width + max_new_tokens)))
        indices = [waiting.pop() for _ in range(size)]
        padding = [width - len(prompts[i]) for i in indices]
        tokens = [[0] * pad + list(prompts[i]) for i, pad in zip(indices, padding, strict=True)]
        steps: list[tuple[Tensor, Tensor]] = []

        def record(_: Tensor, logits: Tensor, steps: list[Any] = steps, rows: list[int] = indices) -> Tensor:
            steps.append(choose(logits, sampler, rows, [len(steps)] * len(rows)))
            return torch.full_like(logits, -torch.inf).scatter_(1, steps[-1][0][:, None], 0.0)

        without_cudnn()(model.generate)(
            input_ids=torch.tensor(tokens, device=model.device),
            attention_mask=(torch.arange(width) >= torch.tensor(padding)[:, None]).long().to(model.device),
            logits_processor=[record],
            max_new_tokens=max_new_tokens,
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            use_cache=True,
            eos_token_id=list(stop),
            pad_token_id=next(iter(stop)),
            **({"alora_offsets": [invocation_length] * size} if invocation_length else {}),
        )
        chosen, logprobs = to_host(*(torch.stack(parts, 1) for parts in zip(*steps, strict=True)))
        for row in map(Continuation, indices, chosen.tolist(), logprobs.tolist()):
            _trim_if_ended(row, stop, max_new_tokens, len(steps))
            yield row
