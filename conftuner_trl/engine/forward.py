"""Forward passes that skip what the adapter can't change.

That is the output of the layers below the lowest adapted one. For an activated LoRA, which acts only from its
invocation tokens on, it is also the keys and values of everything before those tokens.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor

from conftuner_trl.engine.attention import enable_layouts
from conftuner_trl.engine.continuing import run_continued
from conftuner_trl.engine.frozen import FrozenCache, FrozenStates, past_key_values, prefill, stack_key_values
from conftuner_trl.engine.layers import (
    adapting_every_token,
    decoder_layers,
    frozen_depth,
    only_logits_of,
    outputs_of,
    skipping,
)
from conftuner_trl.engine.packing import Packed, TokenTree, shared_length
from conftuner_trl.engine.padding import Padded
from conftuner_trl.engine.reuse import Reuse

# For each row of a batch, indices into that row.
Positions = Sequence[Sequence[int]]
# The tokens to run, the first of them in each row, and their frozen states in order.
_Batch = tuple[Packed, list[int], list[FrozenStates]]
# A batch in which a row departs early from the expected prefix needs a shorter one. This many of those are kept.
_KEPT_PREFIXES = 8
# A token whose keys and values are stored is still attended to, so it isn't quite free.
_SAVED_SHARE = 0.85


@dataclass
class BaseOutput:
    """The starting model's [positions, vocabulary] logits, and [positions, size] hidden states by layer."""

    logits: Tensor
    hidden: dict[int, Tensor]


class CachedForward:
    """Gives the logits of rows by the fastest way that the model allows. All ways give the same result.

    Args:
        model: the model, not yet wrapped for distribution.
        prefix: tokens that rows are expected to start with.
        invocation_length: for an activated LoRA, how many of a row's last tokens invoke it. Otherwise 0.
        budget: bytes of frozen states to keep. Rows beyond it are recomputed at each use.
        fast: False for padded batches.
        sharded: whether every process must run every layer, once per step.
        reuse: the states that other passes keep, which only a packed pass can use. With a plain LoRA, those in its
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
        self.layers = list(decoder_layers(model))
        self.reuse = reuse if reuse and self.packed else Reuse()
        depth = frozen_depth(model) if hasattr(model, "peft_config") or not self.reuse.depth else self.reuse.depth
        self.depth = depth if self.packed and not sharded else 0
        self.cache = self.reuse.frozen or FrozenCache(budget)
        self._has_frozen_states = self.packed and bool(self.depth or invocation_length)
        self._prefixes: dict[tuple[int, ...], FrozenStates] = {}

    def cost(self, row: TokenTree, first_read: int | None = None) -> int:
        """About how many positions a row adds to a batch that reads it from `first_read` on, or else from the cue."""
        if not self.packed:
            return len(row.tokens) * max(1, len(row.branches) - 1)
        end = self._invocation_start(row) if first_read is None else first_read
        stored = self.reuse.store.known(row.tokens[:end]) - len(self.prefix) if self.reuse.store else 0
        if first_read is None and self.invocation_length and self.has_read(row):
            stored = end - len(self.prefix)
        return len(row) - len(self.prefix) - int(max(0, stored) * _SAVED_SHARE)

    def has_read(self, row: TokenTree) -> bool:
        """Whether an earlier pass has kept the row's frozen states."""
        return bool(self.cache.get(_key(self.prefix, row))) or self.reuse.has_states(row, self.depth)

    def share_openings(self, openings: Sequence[Sequence[int]]) -> None:
        """Compute once the long openings that some rows share after the prefix, if there is a store to keep them."""
        if self.reuse.store and openings:
            prefix = self._prefix_states(tuple(commonprefix([self.prefix, *map(list, openings)]))).key_values
            assert prefix is not None
            self.reuse.store.prefill_stems(self.model, prefix, openings, **self._adapter_on_last([0]))

    def forget_answers(self) -> None:
        """Free the store before training. A plain LoRA is about to change its states, so it is not used again."""
        if self.reuse.store:
            self.reuse.store.clear()
        if not self.invocation_length:
            self.reuse = Reuse()

    def logits(self, wrapped: Any, rows: Sequence[TokenTree], keep: Positions) -> Tensor:
        """[kept, vocabulary] logits with gradients, through the model as `wrapped` for distribution."""
        with self._batch(rows, keep) as (batch, keep, adapter):
            return batch.run(wrapped, keep, **adapter)

    @torch.no_grad()
    def inputs_and_outputs(
        self, rows: Sequence[TokenTree], keep: Positions, modules: Sequence[Any]
    ) -> list[tuple[Tensor, Tensor]]:
        """The [kept, size] input and output of each of the adapted `modules`."""
        seen = {}
        with self._batch(rows, keep) as (batch, keep, adapter), ExitStack() as hooks:

            def record(module: Any, inputs: tuple[Tensor], output: Tensor) -> None:
                seen[module] = batch.pick(inputs[0], keep), batch.pick(output, keep)

            for module in modules:
                hooks.enter_context(module.register_forward_hook(record))
            hooks.enter_context(only_logits_of(self.model, [0]))  # none is needed
            batch.run(self.model, [indices[:1] for indices in keep], **adapter)
        return [seen[module] for module in modules]

    @torch.no_grad()
    def base_pass(
        self, rows: Sequence[TokenTree], keep: Positions, layers: Iterable[int] = (), hidden_at: Positions = ()
    ) -> BaseOutput:
        """With any activated LoRA off: the logits at `keep`, and what leaves `layers` at `hidden_at`.

        The rows' frozen states are kept on the way.
        """
        if self.packed:
            return self._packed_base_pass(self._shared_prefix(rows, keep), rows, keep, list(layers), hidden_at)[0]
        batch = Padded(rows, self.model.device)
        with outputs_of(self.layers, layers) as hidden:
            logits = batch.run(self.model, keep, **self._adapter_on_last([0] * len(batch.row_of)))
        return BaseOutput(logits, {layer: batch.pick(states, hidden_at) for layer, states in hidden.items()})

    @contextmanager
    def _batch(
        self, rows: Sequence[TokenTree], keep: Positions
    ) -> Iterator[tuple[Packed | Padded, Positions, dict[str, Any]]]:
        """The batch to run, `keep` as indices into its rows, and the adapter's arguments."""
        if not self.packed:
            padded = Padded(rows, self.model.device)
            offsets = [padded.tokens.shape[1] - self._invocation_start(rows[i]) for i in padded.row_of]
            yield padded, keep, self._adapter_on_last(offsets)
            return
        packed, starts, frozen = self._after_answers(rows, keep) or self._pack(rows, keep)
        hidden = None
        if self.depth and frozen:
            hidden = torch.cat([states.hidden for states in frozen if states.hidden is not None])[None]
            # Reentrant checkpointing needs an input that asks for gradients.
            hidden.requires_grad_(self.model.is_activation_checkpointing)
        with (
            skipping([] if hidden is None else self.layers[: self.depth], hidden),
            adapting_every_token(self.layers if self.invocation_length else []),
        ):
            yield packed, _shifted(keep, starts), self._adapter_on_last([packed.tokens.shape[1]])

    def _after_answers(self, rows: Sequence[TokenTree], keep: Positions) -> _Batch | None:
        """As `_pack`, but starting from the keys and values that answering left, if that saves work."""
        store = self.reuse.store
        if torch.is_grad_enabled() or not store or not store.used:
            return None
        prefix = self._shared_prefix(rows, keep)
        ends = [min(*indices, self._invocation_start(row)) for row, indices in zip(rows, keep, strict=True)]
        starts = [max(len(prefix), store.known(row.tokens[:end])) for row, end in zip(rows, ends, strict=True)]
        kept = [states for row in rows if (states := self.cache.get(_key(prefix, row)))]
        if self.invocation_length and (kept or starts != list(map(self._invocation_start, rows))):
            return None
        frozen = []
        if len(kept) == len(rows):  # then the lower layers needn't run
            frozen = [
                FrozenStates(states.hidden[start - len(prefix) :].to(self.model.device))
                for states, start in zip(kept, starts, strict=True)
                if states.hidden is not None
            ]
        first_layer = self.depth if frozen else 0
        found = (store.find(row.tokens[:start], len(prefix)) for row, start in zip(rows, starts, strict=True))
        stored = [None if key_values is None else key_values[:, first_layer:] for key_values in found]
        past = past_key_values(self._stored_prefix(prefix) or self._prefix_states(prefix), stored, first_layer)
        rest = [row.after(start) for row, start in zip(rows, starts, strict=True)]
        return Packed([], rest, self.model.device, past), starts, frozen

    def _pack(self, rows: Sequence[TokenTree], keep: Positions) -> _Batch:
        """The tokens that the adapter acts on."""
        device = self.model.device
        if self._has_frozen_states:
            prefix = self._shared_prefix(rows, keep)
            frozen = [self._prefix_states(prefix), *self._frozen_states(prefix, rows)]
        else:
            prefix = tuple(rows[0].tokens[: min(shared_length([row.tokens for row in rows]), *map(min, keep))])
            frozen = []
        if not self.invocation_length:
            return Packed(prefix, [row.after(len(prefix)) for row in rows], device), [len(prefix)] * len(rows), frozen
        starts = [self._invocation_start(row) for row in rows]
        invoked = [row.after(start) for row, start in zip(rows, starts, strict=True)]
        past = past_key_values(frozen[0], [states.key_values for states in frozen[1:]], self.depth)
        return Packed([], invoked, device, past), starts, frozen[1:]

    def _frozen_states(self, prefix: tuple[int, ...], rows: Sequence[TokenTree]) -> list[FrozenStates]:
        """Each row's, from the cache or computed now."""
        found = {i: states for i, row in enumerate(rows) if (states := self._kept(prefix, row))}
        if missing := [i for i in range(len(rows)) if i not in found]:
            last_tokens = [[len(rows[i]) - 1] for i in missing]
            with skipping([] if self.invocation_length else self.layers[self.depth :]):
                _, computed = self._packed_base_pass(prefix, [rows[i] for i in missing], last_tokens, [], ())
            found |= zip(missing, computed, strict=True)
        return [found[i].to(self.model.device) for i in range(len(rows))]

    def _kept(self, prefix: tuple[int, ...], row: TokenTree) -> FrozenStates | None:
        if states := self.cache.get(_key(prefix, row)) or self.reuse.load_states(row, self.depth, prefix):
            self.cache.add(_key(prefix, row), states)
        return states

    def _shared_prefix(self, rows: Sequence[TokenTree], keep: Positions) -> tuple[int, ...]:
        """The part of the expected prefix that these rows have, before any position that is read or adapted."""
        ends = (min(*indices, self._invocation_start(row)) for row, indices in zip(rows, keep, strict=True))
        return tuple(
            commonprefix([self.prefix, *(list(row.tokens[:end]) for row, end in zip(rows, ends, strict=True))])
        )

    def _stored_prefix(self, prefix: tuple[int, ...]) -> FrozenStates | None:
        stored = FrozenStates(key_values=self.reuse.store.find(prefix, 0) if self.reuse.store else None)
        return stored.to(self.model.device) if prefix and stored.past_length == len(prefix) else None

    @torch.no_grad()
    def _prefix_states(self, prefix: tuple[int, ...]) -> FrozenStates:
        if prefix not in self._prefixes:
            if len(self._prefixes) == _KEPT_PREFIXES:
                self._prefixes.popitem()
            # A plain LoRA needs the prefix's hidden states too, which the store lacks.
            if self.invocation_length and (stored := self._stored_prefix(prefix)):
                self._prefixes[prefix] = stored
            else:
                with outputs_of(self.layers, [self.depth - 1]) as hidden:
                    key_values = prefill(self.model, prefix, **self._adapter_on_last([0]))
                self._prefixes[prefix] = FrozenStates(hidden[self.depth - 1][0, :-1], key_values)
        return self._prefixes[prefix]

    @torch.no_grad()
    def _packed_base_pass(
        self,
        prefix: tuple[int, ...],
        rows: Sequence[TokenTree],
        keep: Positions,
        layers: list[int],
        hidden_at: Positions,
    ) -> tuple[BaseOutput, list[FrozenStates]]:
        shared, store = self._prefix_states(prefix), self.reuse.store
        read = sorted({*layers, *([self.depth - 1] if self.depth else [])})
        has_outputs = bool(store and store.layers and set(read) <= set(store.layers))
        read = list(store.layers) if store and has_outputs else read
        stored = [self._stored(row, len(prefix), min(at), has_outputs) for row, at in zip(rows, keep, strict=True)]
        starts = [len(prefix) + past.past_length for past in stored]
        own = [row.after(start) for row, start in zip(rows, starts, strict=True)]
        earlier = past_key_values(shared, [past.key_values for past in stored])
        packed = Packed([], own, self.model.device, earlier, bool(self.invocation_length))
        known, adapter_off = [past.hidden for past in stored], self._adapter_on_last([0])
        logits, hidden = run_continued(self.model, packed, known, read, _shifted(keep, starts), **adapter_off)

        def outputs(i: int, layer: int, positions: Iterable[int]) -> Tensor:
            """Counted from the row's end, since its outputs don't reach back to its start."""
            states = hidden[i]
            assert states is not None
            return states[[position - len(rows[i]) for position in positions], read.index(layer)]

        key_values = stack_key_values(packed.recorded, self.depth) if self.invocation_length else None
        frozen = []
        for i, (row, past, start) in enumerate(zip(rows, stored, packed.starts, strict=False)):
            before = None if key_values is None else key_values[start : start + self._invocation_start(own[i])]
            if before is not None and past.key_values is not None:
                before = torch.cat([past.key_values[:, self.depth :].to(before), before])
            adapted = range(self._invocation_start(row) if self.invocation_length else len(prefix), len(row))
            frozen.append(FrozenStates(outputs(i, self.depth - 1, adapted) if self.depth else None, before))
            if self._has_frozen_states:
                self.cache.add(_key(prefix, row), frozen[-1])
                self.reuse.save_states(row, self.depth, shared, frozen[-1])
        picked = {layer: torch.cat([outputs(i, layer, at) for i, at in enumerate(hidden_at)]) for layer in layers}
        return BaseOutput(logits, picked), frozen

    def _stored(self, row: TokenTree, start: int, first_read: int, has_outputs: bool) -> FrozenStates:
        """The states that answering left, from `start` up to the first token that must be computed anyway."""
        store, end = self.reuse.store, min(self._invocation_start(row), len(row.tokens) - 1)
        if store and has_outputs and (found := store.find_states(row.tokens[:end], start)).past_length:
            return found
        if not store or (self.depth and not self.invocation_length):  # a plain LoRA trains on the tokens' outputs
            return FrozenStates()
        return FrozenStates(key_values=store.find(row.tokens[: min(first_read, end)], start))

    def _invocation_start(self, row: TokenTree) -> int:
        return len(row.tokens) - self.invocation_length

    def _adapter_on_last(self, counts: list[int]) -> dict[str, Any]:
        """PEFT's argument for how many last positions of each sequence an activated LoRA acts on."""
        return {"alora_offsets": counts} if self.invocation_length and hasattr(self.model, "peft_config") else {}


def _shifted(positions: Positions, starts: Sequence[int]) -> Positions:
    """The same positions, in rows that have lost the tokens before their `starts`."""
    return [[i - start for i in indices] for indices, start in zip(positions, starts, strict=True)]


def _key(prefix: Sequence[int], row: TokenTree) -> tuple[int, ...]:
    return (len(prefix), len(row.tokens), *row.flat())
