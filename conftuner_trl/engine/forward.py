"""Passes with the adapter on, which skip what it can't change."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from conftuner_trl.engine.base_forward import BaseForward, Positions, rests, shifted
from conftuner_trl.engine.continuing import run_continued
from conftuner_trl.engine.frozen import FrozenStates, joined_states
from conftuner_trl.engine.layers import (
    adapting_every_token,
    depths,
    only_logits_of,
    skipping,
)
from conftuner_trl.engine.packing import Packed, PastKeyValues, TokenTree, grafted
from conftuner_trl.engine.padding import Padded

# The tokens to run, the positions to read among them, and their frozen states in order.
_Batch = tuple[Packed, Positions, list[FrozenStates]]


class CachedForward(BaseForward):
    """Gives the logits of rows by the fastest way that the model allows. All ways give the same result."""

    def logits(self, wrapped: Any, rows: Sequence[TokenTree], keep: Positions) -> Tensor:
        """[kept, vocabulary] logits with gradients, through the model as `wrapped` for distribution."""
        with self._batch(rows, keep) as (batch, keep, adapter):
            return batch.run(wrapped, keep, **adapter)

    @torch.no_grad()
    def states(self, rows: Sequence[TokenTree], keep: Positions, modules: Sequence[Any]) -> list[tuple[Tensor, Tensor]]:
        """The [kept, size] input and output of each of the `modules`, of which none may be in a frozen layer."""
        seen = {}
        with self._batch(rows, keep) as (batch, keep, adapter), ExitStack() as hooks:

            def record(module: Any, inputs: tuple[Tensor], output: Any) -> None:
                output = output[0] if isinstance(output, tuple) else output
                seen[module] = batch.pick(inputs[0], keep), batch.pick(output, keep)

            for module in modules:
                hooks.enter_context(module.register_forward_hook(record))
            hooks.enter_context(only_logits_of(self.model, [0]))  # none is needed
            if self.depth:  # nor is any layer above the modules
                depth_of = depths(self.layers)
                top = max(depth_of.get(module, len(self.layers)) for module in modules)
                hooks.enter_context(skipping(self.layers[top + 1 :]))
            batch.run(self.model, [indices[:1] for indices in keep], **adapter)
        return [seen[module] for module in modules]

    @torch.no_grad()
    def read_on(self, row: TokenTree, keep: Sequence[int], length: int) -> Tensor:
        """A plain LoRA's [kept, vocabulary] logits, skipping stored tokens. Then stores the row's first `length`."""
        store = self.reuse.store
        assert store
        start = store.known(row.tokens[: min(keep)])
        earlier = store.find(row.tokens[:start], 0)
        past, layers = PastKeyValues(rows=[earlier]), range(len(self.layers))
        packed = Packed([], [row.after(start)], self.model.device, past, layers)
        logits, _ = run_continued(self.model, packed, [None], [], shifted([keep], [start]))
        key_values = packed.recorded if earlier is None else torch.cat([earlier.to(packed.recorded), packed.recorded])
        store.extend(row.tokens[:length], key_values[:length])
        return logits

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
        packed, keep, frozen = self._after_answers(rows, keep) or self._pack(rows, keep)
        if (hidden := joined_states(frozen) if self.depth else None) is not None:
            # Reentrant checkpointing needs an input that asks for gradients.
            hidden.requires_grad_(self.model.is_activation_checkpointing)
        with (
            skipping([] if hidden is None else self.layers[: self.depth], hidden),
            adapting_every_token(self.layers if self.invocation_length else []),
        ):
            yield packed, keep, self._adapter_on_last([packed.tokens.shape[1]])

    def _after_answers(self, rows: Sequence[TokenTree], keep: Positions) -> _Batch | None:
        """Pack the rows to start from the keys and values that generation stored. None where that saves no work."""
        store = self.reuse.store
        if torch.is_grad_enabled() or not store or not store.used:
            return None
        starts = self._starts(rows, keep)
        ends = [min(*indices, self._invocation_start(row)) for row, indices in zip(rows, keep, strict=True)]
        cuts = [max(start, store.known(row.tokens[:end])) for row, start, end in zip(rows, starts, ends, strict=True)]
        kept = [states for row, start in zip(rows, starts, strict=True) if (states := self._in_memory(row, start))]
        if self.invocation_length and (kept or cuts != list(map(self._invocation_start, rows))):
            return None
        frozen = []
        if len(kept) == len(rows):  # then the lower layers needn't run
            frozen = [
                FrozenStates(states.hidden[cut - start :].to(self.model.device))
                for states, start, cut in zip(kept, starts, cuts, strict=True)
                if states.hidden is not None
            ]
        first_layer = self.depth if frozen else 0
        found = (store.find(row.tokens[:cut], start) for row, start, cut in zip(rows, starts, cuts, strict=True))
        stored = [None if key_values is None else key_values[:, first_layer:] for key_values in found]
        past = PastKeyValues(self._prefix_states().key_values, stored, first_layer)
        return Packed([], rests(rows, starts, cuts), self.model.device, past), shifted(keep, cuts), frozen

    def _pack(self, rows: Sequence[TokenTree], keep: Positions) -> _Batch:
        """Pack the tokens that the adapter acts on, with the positions to read and any frozen states."""
        device, starts = self.model.device, self._starts(rows, keep)
        frozen = self._frozen_states(rows, starts) if self._has_frozen_states else []
        if self.invocation_length:
            cuts = list(map(self._invocation_start, rows))
            past = PastKeyValues(self._prefix_states().key_values, [states.key_values for states in frozen], self.depth)
            return Packed([], rests(rows, starts, cuts), device, past), shifted(keep, cuts), frozen
        trees, places, repeated = grafted(rests(rows, starts, starts), shifted(keep, starts))
        frozen = [
            FrozenStates(None if states.hidden is None else states.hidden[count:])
            for states, count in zip(frozen, repeated, strict=False)
        ]
        if not any(starts):
            return Packed([], trees, device), places, frozen
        return Packed(self.prefix, trees, device), places, frozen and [self._prefix_states(), *frozen]
