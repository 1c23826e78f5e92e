"""Generate many replies at once. A finished row leaves the batch, and a waiting one takes its place."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from conftuner_trl.engine.frozen import FrozenStates, by_layer, past_key_values, prefill
from conftuner_trl.engine.key_value_store import KeyValueStore
from conftuner_trl.engine.packing import PREFILL_TOKENS, Packed, PastKeyValues, TokenTree, shared_length
from conftuner_trl.engine.sampling import Sampler, choose
from conftuner_trl.engine.slots import SlotCache

# Long rows shrink the batch, so that memory depends on this count and not on the data.
CACHED_TOKENS = 32_768
# Waiting rows are admitted once the share of slots in use has fallen to this, since prefill is faster in bulk.
_REFILL_AT = 0.75


@dataclass
class Continuation:
    """The tokens generated for prompt number `index`, stop token included, and their log-probabilities."""

    index: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class _ContinuousBatch:
    """The rows that are `waiting` and `active`, and the two kinds of pass that move them on."""

    def __init__(
        self,
        model: Any,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        batch_size: int,
        invocation_length: int,
        sampler: Sampler | None,
        store: KeyValueStore | None,
    ) -> None:
        self.model, self.batch_size, self.sampler = model, batch_size, sampler
        self.activated, self.room = bool(invocation_length), invocation_length + max_new_tokens
        # An activated LoRA is off in prefill and on in decoding steps, so its invocation is fed step by step.
        self.to_feed = [list(prompt[len(prompt) - invocation_length :]) for prompt in prompts]
        prompts = [prompt[: len(prompt) - invocation_length] for prompt in prompts]
        shared = shared_length(prompts)
        self.prompts, self.store = prompts, store
        self.shared = prefill(model, prompts[0][:shared], **self._adapter_on_last([0]))
        # A contiguous copy, since every step multiplies by it.
        by_layers = by_layer(self.shared[None], 0).items()
        self.prefix = PastKeyValues(shared, {layer: (k.contiguous(), v.contiguous()) for layer, (k, v) in by_layers})
        if store:
            store.prefill_stems(model, self.shared, [prompt[:-1] for prompt in prompts])
        self.own_tokens = [prompt[shared:] for prompt in prompts]
        self.waiting = sorted(range(len(prompts)), key=lambda i: len(prompts[i]))  # the longest is taken first
        self.active: list[Continuation] = []
        self.cache = SlotCache(self.prefix, 0, 0, model.device)

    def advance(self) -> None:
        """Prefill waiting rows if there is room for enough of them, or else decode one token of each active row."""
        width = len(self.own_tokens[self.waiting[-1]]) + self.room if self.waiting else 0
        if not self.active:
            slots = max(1, min(self.batch_size, len(self.waiting), CACHED_TOKENS // width))
            self.cache = SlotCache(self.prefix, slots, width, self.model.device)
        # Once much shorter rows are next, let the batch drain, so that it can be rebuilt with more slots.
        draining = self.cache.slots < self.batch_size and width < self.cache.width // 2
        if self.waiting and len(self.active) <= self.cache.slots * _REFILL_AT and not draining:
            while self.waiting and len(self.active) < self.cache.slots:
                self._prefill()
        else:
            tokens = [self.to_feed[row.index].pop(0) for row in self.active]
            self._extend(self.active, self.cache.step(self.model, tokens, **self._adapter_on_last([1] * len(tokens))))

    def keep(self, slots: list[int]) -> None:
        """Drop the active rows in all other slots, whose keys and values go to the store."""
        for slot, row in enumerate(self.active):
            if self.store and slot not in slots:
                self.store.add([*self.prompts[row.index], *row.tokens[:-1]], self.shared, self.cache.key_values(slot))
        self.active = [self.active[slot] for slot in self.cache.keep(slots)]

    def _prefill(self) -> None:
        fit_in_a_pass = max(1, PREFILL_TOKENS // len(self.own_tokens[self.waiting[-1]]))
        count = min(fit_in_a_pass, len(self.waiting), self.cache.slots - len(self.active))
        new = [Continuation(self.waiting.pop()) for _ in range(count)]
        stored = [
            self.store.find(self.prompts[row.index][:-1], len(self.shared)) if self.store else None for row in new
        ]
        known = [0 if past is None else len(past) for past in stored]
        rows = [TokenTree(self.own_tokens[row.index][count:]) for row, count in zip(new, known, strict=True)]
        past = past_key_values(FrozenStates(key_values=self.shared), stored)
        packed = Packed([], rows, self.model.device, past, record=True)
        self._extend(new, packed.run(self.model, [[len(row) - 1] for row in rows], **self._adapter_on_last([0])))
        self.cache.admit(packed, [len(row) for row in rows])
        self.active += new

    def _extend(self, rows: list[Continuation], logits: Tensor) -> None:
        """Give each row its next token from the [rows, vocabulary] logits, unless it still has tokens to be fed."""
        chosen = choose(logits, self.sampler, [row.index for row in rows], [len(row.tokens) for row in rows])
        for row, (token, logprob) in zip(rows, chosen, strict=True):
            if not self.to_feed[row.index]:
                self.to_feed[row.index].append(token)
                row.tokens.append(token)
                row.logprobs.append(logprob)

    def _adapter_on_last(self, counts: list[int]) -> dict[str, Any]:
        return {"alora_offsets": counts} if self.activated else {}


@torch.no_grad()
def decode(
    model: Any,
    prompts: Sequence[Sequence[int]],
    stop: Collection[int],
    max_new_tokens: int,
    batch_size: int,
    invocation_length: int = 0,
    sampler: Sampler | None = None,
    store: KeyValueStore | None = None,
) -> Iterator[Continuation]:
    """Yield each prompt's continuation as it finishes. The model must have passed `enable_layouts`.

    An activated LoRA acts on the last `invocation_length` tokens of each prompt, and on what follows. A `store`, which
    is for the base model alone, is read for openings that prompts share, and given each finished row.
    """

    def finished(row: Continuation) -> bool:
        return bool(row.tokens) and (row.tokens[-1] in stop or len(row.tokens) == max_new_tokens)

    batch = _ContinuousBatch(model, prompts, max_new_tokens, batch_size, invocation_length, sampler, store)
    while batch.waiting or batch.active:
        batch.advance()
        yield from filter(finished, batch.active)
        batch.keep([slot for slot, row in enumerate(batch.active) if not finished(row)])


@torch.no_grad()
def decode_padded(
    model: Any,
    prompts: Sequence[Sequence[int]],
    stop: Collection[int],
    max_new_tokens: int,
    batch_size: int,
    invocation_length: int = 0,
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
            **({"alora_offsets": [invocation_length] * size} if invocation_length else {}),
        )
        for index, chosen in zip(indices, zip(*steps, strict=True), strict=True):
            end = next((i + 1 for i, (token, _) in enumerate(chosen) if token in stop), len(chosen))
            yield Continuation(index, [token for token, _ in chosen[:end]], [logprob for _, logprob in chosen[:end]])
