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
from conftuner_trl.engine.frozen import FrozenCache, FrozenStates, past_key_values, stack_key_values
from conftuner_trl.engine.layers import decoder_layers, frozen_depth, outputs_of, skipping
from conftuner_trl.engine.packing import Packed, TokenTree, shared_length
from conftuner_trl.engine.padding import Padded

# For each row of a batch, indices into that row.
Positions = Sequence[Sequence[int]]
# A batch in which a row departs early from the expected prefix needs a shorter one. This many of those are kept.
_KEPT_PREFIXES = 8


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
    """

    def __init__(
        self,
        model: Any,
        prefix: Sequence[int],
        invocation_length: int = 0,
        budget: int = 0,
        fast: bool = True,
        sharded: bool = False,
    ) -> None:
        self.model, self.prefix, self.invocation_length = model, list(prefix), invocation_length
        self.packed = fast and not (sharded and invocation_length) and enable_layouts(model)
        self.layers = list(decoder_layers(model))
        self.depth = frozen_depth(model) if self.packed and not sharded else 0
        self.cache = FrozenCache(budget)
        self._has_frozen_states = self.packed and bool(self.depth or invocation_length)
        self._prefixes: dict[tuple[int, ...], FrozenStates] = {}

    def cost(self, row: TokenTree) -> int:
        """About how many positions a row adds to a batch."""
        return len(row) - len(self.prefix) if self.packed else len(row.tokens) * max(1, len(row.branches) - 1)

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
        packed, starts, frozen = self._pack(rows, keep)
        hidden = None
        if self.depth:
            hidden = torch.cat([states.hidden for states in frozen if states.hidden is not None])[None]
            # Reentrant checkpointing needs an input that asks for gradients.
            hidden.requires_grad_(self.model.is_activation_checkpointing)
        with skipping(self.layers[: self.depth], hidden):
            yield packed, _shifted(keep, starts), self._adapter_on_last([packed.tokens.shape[1]])

    def _pack(self, rows: Sequence[TokenTree], keep: Positions) -> tuple[Packed, list[int], list[FrozenStates]]:
        """The tokens that the adapter acts on, the first of them in each row, and their frozen states in order."""
        device = self.model.device
        if self._has_frozen_states:
            prefix = self._shared_prefix(rows, keep)
            frozen = [self._prefixes[prefix], *self._frozen_states(prefix, rows)]
        else:
            prefix = tuple(rows[0].tokens[: min(shared_length([row.tokens for row in rows]), *map(min, keep))])
            frozen = []
        if not self.invocation_length:
            return Packed(prefix, [row.after(len(prefix)) for row in rows], device), [len(prefix)] * len(rows), frozen
        starts = [self._invocation_start(row) for row in rows]
        invoked = [row.after(start) for row, start in zip(rows, starts, strict=True)]
        return Packed([], invoked, device, past_key_values(frozen[0], frozen[1:], self.depth)), starts, frozen[1:]

    def _frozen_states(self, prefix: tuple[int, ...], rows: Sequence[TokenTree]) -> list[FrozenStates]:
        """Each row's, from the cache or computed now."""
        found = {i: states for i, row in enumerate(rows) if (states := self.cache.get(_key(prefix, row)))}
        if missing := [i for i in range(len(rows)) if i not in found]:
            last_tokens = [[len(rows[i]) - 1] for i in missing]
            with skipping([] if self.invocation_length else self.layers[self.depth :]):
                _, computed = self._packed_base_pass(prefix, [rows[i] for i in missing], last_tokens, [], ())
            found |= zip(missing, computed, strict=True)
        return [found[i].to(self.model.device) for i in range(len(rows))]

    @torch.no_grad()
    def _shared_prefix(self, rows: Sequence[TokenTree], keep: Positions) -> tuple[int, ...]:
        """The part of the expected prefix that these rows have, with its states computed."""
        openings = (list(row.tokens[: min(indices)]) for row, indices in zip(rows, keep, strict=True))
        prefix = tuple(commonprefix([self.prefix, *openings]))
        if prefix not in self._prefixes:
            # One token more, since a prefix may be empty.
            packed = Packed([], [TokenTree([*prefix, 0])], self.model.device, record=True)
            with outputs_of(self.layers, [self.depth - 1]) as hidden:
                packed.run(self.model, [[0]], **self._adapter_on_last([0]))
            if len(self._prefixes) == _KEPT_PREFIXES:
                self._prefixes.popitem()
            key_values = stack_key_values(packed.recorded, 0)
            self._prefixes[prefix] = FrozenStates(hidden[self.depth - 1][0, :-1], key_values[:-1])
        return prefix

    @torch.no_grad()
    def _packed_base_pass(
        self,
        prefix: tuple[int, ...],
        rows: Sequence[TokenTree],
        keep: Positions,
        layers: list[int],
        hidden_at: Positions,
    ) -> tuple[BaseOutput, list[FrozenStates]]:
        own = [row.after(len(prefix)) for row in rows]
        past = past_key_values(self._prefixes[prefix])
        packed = Packed([], own, self.model.device, past, record=bool(self.invocation_length))
        keep, hidden_at = (_shifted(positions, [len(prefix)] * len(positions)) for positions in (keep, hidden_at))
        with outputs_of(self.layers, {*layers, self.depth - 1}) as hidden:
            logits = packed.run(self.model, keep, **self._adapter_on_last([0]))

        key_values = stack_key_values(packed.recorded, self.depth) if self.invocation_length else None
        frozen = []
        for row, part, start in zip(rows, own, packed.starts, strict=False):
            first_adapted = start + self._invocation_start(part) if self.invocation_length else start
            states = FrozenStates(
                hidden[self.depth - 1][0, first_adapted : start + len(part)] if self.depth else None,
                None if key_values is None else key_values[start:first_adapted],
            )
            if self._has_frozen_states:
                self.cache.add(_key(prefix, row), states)
            frozen.append(states)
        return BaseOutput(logits, {layer: packed.pick(hidden[layer], hidden_at) for layer in layers}), frozen

    def _invocation_start(self, row: TokenTree) -> int:
        return len(row.tokens) - self.invocation_length

    def _adapter_on_last(self, counts: list[int]) -> dict[str, Any]:
        """PEFT's argument for how many last positions of each sequence an activated LoRA acts on."""
        return {"alora_offsets": counts} if self.invocation_length else {}


def _shifted(positions: Positions, starts: Sequence[int]) -> Positions:
    """The same positions, in rows that have lost the tokens before their `starts`."""
    return [[i - start for i in indices] for indices, start in zip(positions, starts, strict=True)]


def _key(prefix: Sequence[int], row: TokenTree) -> tuple[int, ...]:
    return (len(prefix), *row.flat()[len(prefix) :])
