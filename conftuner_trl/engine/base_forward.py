"""Passes of the starting model, which keep what an adapter can't change.

That is the output of the layers below the lowest adapted one. For an activated LoRA, which acts only from its
invocation tokens on, it is also the keys and values of everything before those tokens.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

from conftuner_trl.engine.budgets import PASS_TOKENS, budget_of
from conftuner_trl.engine.continuing import run_continued
from conftuner_trl.engine.frozen import FrozenCache, FrozenStates, joined_states, prefill
from conftuner_trl.engine.layers import (
    decoder_layers,
    feeding_forward_in_parts,
    frozen_depth,
    only_logits_of,
    outputs_of,
    skipping,
)
from conftuner_trl.engine.layout_trial import enable_layouts
from conftuner_trl.engine.packing import Packed, PastKeyValues, TokenTree, batches, batches_by_prefix, grafted
from conftuner_trl.engine.padding import Padded
from conftuner_trl.engine.reuse import Reuse
from conftuner_trl.errors import is_out_of_memory

# For each row of a batch, indices into that row.
Positions = Sequence[Sequence[int]]
Result = TypeVar("Result")
# A token whose keys and values are stored is still attended to, so it isn't quite free.
_SAVED_SHARE = 0.85


@dataclass
class BaseOutput:
    """The starting model's [positions, vocabulary] logits, and [positions, size] hidden states by layer."""

    logits: Tensor
    hidden: dict[int, Tensor]


class BaseForward:
    """Gives the starting model's outputs and frozen states for rows, and computes only what no earlier pass has kept.

    Args:
        model: the model, not yet wrapped for distribution.
        prefix: tokens that most rows start with, which are read once for all of those. Any other row is read whole.
        invocation_length: for an activated LoRA, how many of a row's last tokens invoke it. Otherwise 0.
        budget: bytes of frozen states to keep in main memory, once a card's share is full.
        fast: False for padded batches.
        sharded: whether every process must run every layer, once per step.
        reuse: states kept by other passes, which only a packed pass can use. With a plain LoRA, those in its
            store must be of the model as it is now.
    """

    def __init__(
        self,
        model: Any,
        prefix: Sequence[int],
        invocation_length: int = 0,
        budget: int = 0,
        fast: bool = True,
        sharded: bool = False,
        reuse: Reuse | None = None,
    ) -> None:
        self.model, self.prefix, self.invocation_length = model, list(prefix), invocation_length
        self.packed = fast and not (sharded and invocation_length) and enable_layouts(model)
        # Sharded processes must make the same passes, whatever memory each has free.
        self.budget, self._sharded = budget_of(model), sharded
        self.pass_tokens = PASS_TOKENS if sharded else self.budget.pass_tokens
        self.layers = list(decoder_layers(model))
        # PEFT runs the trained copy of a module before the invocation too, though answering ran the original.
        differs = invocation_length and getattr(getattr(model, "active_peft_config", None), "modules_to_save", None)
        self.reuse = reuse if reuse and self.packed and not differs else Reuse()
        depth = frozen_depth(model) if hasattr(model, "peft_config") or not self.reuse.depth else self.reuse.depth
        self._skips_layers = self.packed and not sharded
        self.depth = depth if self._skips_layers else 0
        self.cache = (self.reuse.depth in (None, self.depth) and self.reuse.frozen) or FrozenCache(budget)
        self.cache.card_budget = self.budget.frozen_bytes or 0
        if self.reuse.store:
            self.reuse.store.settle(model)
        self._has_frozen_states = self.packed and bool(self.depth or invocation_length)
        self._of_prefix: FrozenStates | None = None

    def cost(self, row: TokenTree, first_read: int | None = None) -> int:
        """About how many positions a row adds to a batch that reads it from `first_read` on, or else from the cue."""
        if not self.packed:
            return len(row.tokens) * max(1, len(row.branches) - 1)
        store, start, end = self.reuse.store, self._start(row), self._invocation_start(row)
        if first_read is not None:
            stored = self._stored(row, start, first_read, bool(store and store.layers)).past_length
            stored = min(stored, first_read - start)  # a position that is read has logits, which are large
        elif self.invocation_length and self.has_read(row):
            stored = end - start
        else:
            stored = store.known(row.tokens[:end]) - start if store else 0
        return len(row) - start - int(max(0, stored) * _SAVED_SHARE)

    def make_room_for(self, rows: Sequence[TokenTree]) -> None:
        """Unless all these rows' frozen states are kept already, forget those of any others."""
        if not all(map(self.has_read, rows)):
            self.cache.keep_only({_key(row, self._start(row)) for row in rows})

    def has_prefix(self, tokens: Sequence[int]) -> bool:
        """Whether the tokens start with the prefix."""
        return list(tokens[: len(self.prefix)]) == self.prefix

    def has_read(self, row: TokenTree) -> bool:
        """Whether an earlier pass has kept the row's frozen states."""
        return bool(self._in_memory(row, self._start(row)))

    def share_prefixes(self, prompts: Sequence[Sequence[int]]) -> None:
        """Prefill `reuse.store`, if there is one, with each long passage that some prompts share after the prefix."""
        prompts = list(filter(self.has_prefix, prompts))
        if self.reuse.store and len(prompts) > 1:
            # An empty prefix still has a shape.
            states = self._prefix_states() if self.prefix else prefill(self.model, (), **self._adapter_on_last([0]))
            prefix = FrozenStates(key_values=states.key_values)
            self.reuse.store.prefill_stems(self.model, prefix, prompts, **self._adapter_on_last([0]))

    def in_batches(
        self,
        rows: Sequence[TokenTree],
        work: Callable[[list[int]], Result],
        first_read: Sequence[int | None] = (),
        desc: str | None = None,
    ) -> Iterator[tuple[list[int], Result]]:
        """Each batch of the rows' indices, with what `work` makes of it in passes without gradients.

        Where memory runs out, the batch and all later ones are halved, and at a single row the caches are emptied.
        `first_read` is as for `cost`, and `desc` titles a progress bar.
        """
        if self.packed and not (self.reuse.store or self.invocation_length or first_read):
            # With a plain LoRA, neighbours in a batch compute their shared prefix once.
            whole = batches_by_prefix([row.after(self._start(row)) for row in rows], self.pass_tokens)
        else:
            whole = batches(list(map(self.cost, rows, first_read or [None] * len(rows))), self.pass_tokens)
        parts = 1
        for waiting in tqdm(list(whole), desc, disable=not desc, mininterval=1):
            count = len(waiting)
            while batch := waiting[: math.ceil(count / parts)]:
                try:
                    result = work(batch)
                except (RuntimeError, MemoryError) as error:
                    if self._sharded or not is_out_of_memory(error) or not (len(batch) > 1 or self._empty_caches()):
                        raise
                    parts *= 2
                else:
                    waiting = waiting[len(batch) :]
                    yield batch, result

    def _empty_caches(self) -> bool:
        """Give up the kept states, and keep no more on a card. Returns whether that frees any memory."""
        store = self.reuse.store
        held = bool(self.cache.used or self.cache.used_on_card or (store and store.used))
        self.cache.clear()
        self.cache.card_budget = min(1, self.cache.card_budget)  # 0 would mean that there is no card to spill from
        if store:
            store.clear()
        return held

    def freeze_below(self, depth: int, rows: Sequence[TokenTree] = (), desc: str | None = None) -> None:
        """With a plain LoRA, treat the lowest `depth` layers as frozen from now on, and cache their output.

        Any of the `rows` that are cached at a lower depth continue from there, so no layer reads them twice.
        """
        if not self._skips_layers or depth == self.depth:
            return
        self._of_prefix = None  # the adapter may have changed in the layers that are now to be frozen
        kept = {_key(row, self._start(row)): row for row in rows if depth > self.depth and self.has_read(row)}
        self.cache.keep_only(kept)
        rows = list(kept.values())

        def go_on(batch: list[int]) -> None:
            some = [rows[i] for i in batch]
            starts = list(map(self._start, some))
            self._keep_outputs(depth, some, starts, self._frozen_states(some, starts))

        try:
            list(self.in_batches(rows, go_on, desc=desc))
        except BaseException:
            self.cache.clear()  # it has states of both depths
            raise
        self.depth, self._has_frozen_states, self._of_prefix = depth, bool(depth), None

    @torch.no_grad()
    def base_pass(
        self, rows: Sequence[TokenTree], keep: Positions, layers: Iterable[int] = (), hidden_at: Sequence[range] = ()
    ) -> BaseOutput:
        """With any activated LoRA off: the logits at `keep`, and what leaves `layers` at `hidden_at`.

        The rows' frozen states are kept on the way.
        """
        if self.packed:
            return self._packed_base_pass(rows, self._starts(rows, keep), keep, list(layers), hidden_at)[0]
        batch = Padded(rows, self.model.device)
        with outputs_of(self.layers, layers) as hidden:
            logits = batch.run(self.model, keep, **self._adapter_on_last([0] * len(batch.row_of)))
        return BaseOutput(logits, {layer: batch.pick(states, hidden_at) for layer, states in hidden.items()})

    def _start(self, row: TokenTree, read: Iterable[int] = ()) -> int:
        """Where the row's own tokens start: after the prefix, if it has that before any position `read` or adapted."""
        length = len(self.prefix)
        follows = length <= min([*read, self._invocation_start(row)]) and self.has_prefix(row.tokens)
        return length if follows else 0

    def _starts(self, rows: Sequence[TokenTree], keep: Positions) -> list[int]:
        return [self._start(row, read) for row, read in zip(rows, keep, strict=True)]

    def _frozen_states(self, rows: Sequence[TokenTree], starts: Sequence[int]) -> list[FrozenStates]:
        """Each row's frozen states from its start on, from the cache or computed now."""
        found = {i: states for i, row in enumerate(rows) if (states := self._in_memory(row, starts[i]))}
        if missing := [i for i in range(len(rows)) if i not in found]:
            computed = self._compute_frozen_states([rows[i] for i in missing], [starts[i] for i in missing])
            found |= zip(missing, computed, strict=True)
        return [found[i].to(self.model.device) for i in range(len(rows))]

    def _compute_frozen_states(self, rows: Sequence[TokenTree], starts: Sequence[int]) -> list[FrozenStates]:
        if self.invocation_length:
            return self._packed_base_pass(rows, starts, [[len(row) - 1] for row in rows], [], ())[1]
        return self._keep_outputs(self.depth, rows, starts, ())

    @torch.no_grad()
    def _keep_outputs(
        self, depth: int, rows: Sequence[TokenTree], starts: Sequence[int], frozen: Sequence[FrozenStates]
    ) -> list[FrozenStates]:
        """Cache what leaves the lowest `depth` layers for each row, starting from any `frozen` states of theirs."""
        own = rests(rows, starts, starts)
        trees, places, repeated = grafted(own, [[len(row) - 1] for row in own])
        past = PastKeyValues(self._prefix_states().key_values)
        packed, hidden = Packed([], trees, self.model.device, past), joined_states(frozen, repeated)
        with (
            skipping([] if hidden is None else self.layers[: self.depth], hidden),
            skipping(self.layers[depth:]),
            feeding_forward_in_parts(self.layers, packed.tokens.shape[1]),
            only_logits_of(self.model, [0]),
            outputs_of(self.layers, [depth - 1]) as outputs,
        ):
            packed.run(self.model, places)
        parts = outputs[depth - 1][0].split([len(row) - count for row, count in zip(own, repeated, strict=True)])
        found, stem = [], parts[0]
        for part, count in zip(parts, repeated, strict=True):
            stem = stem if count else part
            found.append(FrozenStates(torch.cat([stem[:count], part])))
        for row, start, states in zip(rows, starts, found, strict=True):
            self.cache.replace(_key(row, start), states)
        return found

    def _in_memory(self, row: TokenTree, start: int) -> FrozenStates | None:
        return self.cache.get(_key(row, start))

    def _prefix_states(self) -> FrozenStates:
        """The prefix's keys and values, and for a plain LoRA the hidden states that enter its lowest layer."""
        if not self.prefix:
            return FrozenStates()
        if self._of_prefix is None:
            store, layers = self.reuse.store, [self.depth - 1] if self.depth and not self.invocation_length else []
            stored = store.find_states(self.prefix, 0, layers) if store else FrozenStates()
            if stored.past_length < len(self.prefix):
                stored = prefill(self.model, self.prefix, layers, **self._adapter_on_last([0]))
            hidden = None if stored.hidden is None else stored.hidden[:, 0]
            self._of_prefix = FrozenStates(hidden, stored.key_values).to(self.model.device)
        return self._of_prefix

    @torch.no_grad()
    def _packed_base_pass(
        self,
        rows: Sequence[TokenTree],
        starts: Sequence[int],
        keep: Positions,
        layers: list[int],
        hidden_at: Sequence[range],
    ) -> tuple[BaseOutput, list[FrozenStates]]:
        store = self.reuse.store
        read = sorted({*layers, *([self.depth - 1] if self.depth else [])})
        has_outputs = bool(store and store.layers and set(read) <= set(store.layers))
        read = list(store.layers) if store and has_outputs else read
        stored = [
            self._stored(row, start, min(at), has_outputs) for row, start, at in zip(rows, starts, keep, strict=True)
        ]
        cuts = [start + past.past_length for start, past in zip(starts, stored, strict=True)]
        own = rests(rows, starts, cuts)
        earlier = PastKeyValues(self._prefix_states().key_values, [past.key_values for past in stored])
        adapted_layers = range(self.depth, len(self.layers)) if self.invocation_length else range(0)
        packed = Packed([], own, self.model.device, earlier, adapted_layers)
        known, adapter_off = [past.hidden for past in stored], self._adapter_on_last([0])
        adapted = [
            range(self._invocation_start(row) if self.invocation_length else start, len(row))
            for row, start in zip(rows, starts, strict=True)
        ]
        firsts = [min([span.start, *at]) - cut for span, at, cut in zip(adapted, hidden_at or keep, cuts, strict=True)]
        logits, hidden = run_continued(self.model, packed, known, read, shifted(keep, cuts), firsts, **adapter_off)

        def outputs(i: int, layer: int, span: range) -> Tensor:
            """Row `i`'s outputs of `layer` along `span`, indexed from its end since the first may be absent."""
            states = hidden[i]
            assert states is not None
            return states[len(states) - len(rows[i]) + span.start :][: len(span), read.index(layer)]

        key_values = packed.recorded if self.invocation_length else None
        frozen = []
        for i, (row, past, start) in enumerate(zip(rows, stored, packed.starts, strict=False)):
            before = None if key_values is None else key_values[start : start + self._invocation_start(own[i])]
            if before is not None and past.key_values is not None:
                before = torch.cat([past.key_values[:, self.depth :].to(before), before])
            frozen.append(FrozenStates(outputs(i, self.depth - 1, adapted[i]) if self.depth else None, before))
            if self._has_frozen_states:
                self.cache.add(_key(row, starts[i]), frozen[-1])
        picked = {layer: torch.cat([outputs(i, layer, at) for i, at in enumerate(hidden_at)]) for layer in layers}
        return BaseOutput(logits, picked), frozen

    def _stored(self, row: TokenTree, start: int, first_read: int, has_outputs: bool) -> FrozenStates:
        """The row's states from token `start` on that generation left in `reuse.store`, and that a pass can skip.

        They end before the adapter's invocation, and by `first_read` unless the store `has_outputs` of layers too.
        """
        store, end = self.reuse.store, min(self._invocation_start(row), len(row.tokens) - 1)
        if store and has_outputs and (found := store.find_states(row.tokens[:end], start, store.layers)).past_length:
            return found
        if not store or (self.depth and not self.invocation_length):  # a plain LoRA trains on the tokens' outputs
            return FrozenStates()
        return FrozenStates(key_values=store.find(row.tokens[: min(first_read, end)], start))

    def _invocation_start(self, row: TokenTree) -> int:
        return len(row.tokens) - self.invocation_length

    def _adapter_on_last(self, counts: list[int]) -> dict[str, Any]:
        """PEFT's argument for how many last positions of each sequence an activated LoRA acts on."""
        return {"alora_offsets": counts} if self.invocation_length and hasattr(self.model, "peft_config") else {}


def shifted(positions: Positions, starts: Sequence[int]) -> Positions:
    """Re-index each row's `positions` for that row without the tokens before its entry in `starts`."""
    return [[i - start for i in indices] for indices, start in zip(positions, starts, strict=True)]


def rests(rows: Sequence[TokenTree], starts: Sequence[int], cuts: Sequence[int]) -> list[TokenTree]:
    """Each row from its cut on, for a packed batch. One whose own tokens start at 0 stands apart from the prefix."""
    return [replace(row.after(cut), stands_apart=not start) for row, start, cut in zip(rows, starts, cuts, strict=True)]


def _key(row: TokenTree, start: int) -> tuple[int, ...]:
    return (start, len(row.tokens), *row.flat())
