"""Generate many replies at once. A finished row leaves the batch, and a waiting one takes its place."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .attention import KeyValue, forward
from .packing import PREFILL_TOKENS, Memory, Packed, Row, remember_prefix, shared_length
from .sampling import Sampler, choose

# Long rows shrink the batch, so that memory depends on this count and not on the data.
CACHED_TOKENS = 32_768


@dataclass
class Continuation:
    """The tokens generated for prompt number `index`, stop token included, and their log-probabilities."""

    index: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class _Slots:
    """The layout of one decoding step: a cache whose first `len(lengths)` slots are in use."""

    def __init__(self, prefix: Memory, slots: int, width: int, device: torch.device) -> None:
        self.prefix, self.slots, self.width, self.device = prefix, slots, width, device
        self.cache: dict[int, KeyValue] = {}
        self.lengths: list[int] = []

    def admit(self, packed: Packed, lengths: list[int]) -> None:
        first = len(self.lengths)
        for layer, pair in packed.recorded.items():
            if layer not in self.cache:
                key, value = (s.new_zeros(self.slots, s.shape[1], self.width, s.shape[3]) for s in pair)
                self.cache[layer] = key, value
            for store, states in zip(self.cache[layer], pair, strict=True):
                store[first : first + len(lengths), :, : max(lengths)] = packed.pad(states)
        self.lengths += lengths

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
        self._ends = torch.tensor(self.lengths, device=self.device)
        self._rows = torch.arange(len(tokens), device=self.device)
        self._used = max(self.lengths) + 1
        positions = self._ends[:, None] + self.prefix.prefix_length
        self._distance = positions - torch.arange(self.prefix.prefix_length + self._used, device=self.device)
        self.lengths = [length + 1 for length in self.lengths]
        return forward(model, self, positions.new_tensor(tokens)[:, None], positions, 1, **kwargs)[:, 0]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        rows, heads, _, size = query.shape
        for store, states in zip(self.cache[layer], (key, value), strict=True):
            store[self._rows, :, self._ends] = states[:, :, 0]
        keys, values = (store[:rows, :, : self._used] for store in self.cache[layer])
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


@torch.no_grad()
def decode(
    model: Any,
    prompts: Sequence[Sequence[int]],
    stop: Collection[int],
    max_new_tokens: int,
    batch_size: int,
    adapted: int = 0,
    sampler: Sampler | None = None,
) -> Iterator[Continuation]:
    """Yield each prompt's continuation as it finishes. The model must have passed `enable_layouts`.

    An activated LoRA acts on the last `adapted` tokens of each prompt, and on what follows.
    """
    # Those tokens go through decoding steps, where the adapter is on, and the rest through prefill, where it is off.
    to_feed = [list(prompt[len(prompt) - adapted :]) for prompt in prompts]
    prompts = [prompt[: len(prompt) - adapted] for prompt in prompts]
    off = {"alora_offsets": [0]} if adapted else {}
    shared = shared_length(prompts)
    prefix = remember_prefix(model, prompts[0][:shared], **off)
    waiting = sorted(range(len(prompts)), key=lambda i: len(prompts[i]))  # the longest is taken first
    slots = _Slots(prefix, 0, 0, model.device)
    active: list[Continuation] = []

    def extend(rows: list[Continuation], logits: Tensor) -> None:
        chosen = choose(logits, sampler, [row.index for row in rows], [len(row.tokens) for row in rows])
        for row, (token, logprob) in zip(rows, chosen, strict=True):
            if not to_feed[row.index]:
                to_feed[row.index].append(token)
                row.tokens.append(token)
                row.logprobs.append(logprob)

    while waiting or active:
        width = len(prompts[waiting[-1]]) - shared + adapted + max_new_tokens if waiting else 0
        if not active:
            slots = _Slots(prefix, max(1, min(batch_size, len(waiting), CACHED_TOKENS // width)), width, model.device)
        # Once much shorter rows are next, let the batch drain, so that it can be rebuilt with more slots.
        draining = slots.slots < batch_size and width < slots.width // 2
        if waiting and len(active) <= slots.slots * 3 // 4 and not draining:
            while waiting and len(active) < slots.slots:
                fits = max(1, PREFILL_TOKENS // (len(prompts[waiting[-1]]) - shared))
                new = [Continuation(waiting.pop()) for _ in range(min(fits, len(waiting), slots.slots - len(active)))]
                rows = [Row(prompts[row.index][shared:]) for row in new]
                packed = Packed([], rows, model.device, prefix, record=True)
                extend(new, packed.run(model, [[len(row) - 1] for row in rows], **off))
                slots.admit(packed, [len(row) for row in rows])
                active += new
        else:
            on = {"alora_offsets": [1] * len(active)} if adapted else {}
            extend(active, slots.step(model, [to_feed[row.index].pop(0) for row in active], **on))
        done = [bool(row.tokens) and (row.tokens[-1] in stop or len(row.tokens) == max_new_tokens) for row in active]
        yield from (row for row, finished in zip(active, done, strict=True) if finished)
        active = [active[slot] for slot in slots.keep([slot for slot, finished in enumerate(done) if not finished])]


@torch.no_grad()
def decode_padded(
    model: Any,
    prompts: Sequence[Sequence[int]],
    stop: Collection[int],
    max_new_tokens: int,
    batch_size: int,
    adapted: int = 0,
    sampler: Sampler | None = None,
) -> Iterator[Continuation]:
    """The same through transformers' `generate`, for any architecture."""
    waiting = sorted(range(len(prompts)), key=lambda i: len(prompts[i]))
    while waiting:
        width = len(prompts[waiting[-1]])
        size = max(1, min(batch_size, len(waiting), CACHED_TOKENS // (width + max_new_tokens)))
        indices = [waiting.pop() for _ in range(size)]
        padding = [width - len(prompts[i]) for i in indices]
        tokens = [[0] * pad + list(prompts[i]) for i, pad in zip(indices, padding, strict=True)]
        steps: list[list[tuple[int, float]]] = []

        def record(_: Tensor, logits: Tensor, steps: list[Any] = steps, rows: list[int] = indices) -> Tensor:
            steps.append(choose(logits, sampler, rows, [len(steps)] * len(rows)))
            chosen = torch.tensor([[token] for token, _ in steps[-1]], device=logits.device)
            return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0.0)

        model.generate(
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
            **({"alora_offsets": [adapted] * size} if adapted else {}),
        )
        for index, chosen in zip(indices, zip(*steps, strict=True), strict=True):
            end = next((i + 1 for i, (token, _) in enumerate(chosen) if token in stop), len(chosen))
            yield Continuation(index, [token for token, _ in chosen[:end]], [logprob for _, logprob in chosen[:end]])
