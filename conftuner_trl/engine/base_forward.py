"""Passes of the starting model, which keep what an adapter can't change.

That is the output of the layers below the lowest adapted one. For an activated LoRA, which acts only from its
invocation tokens on, it is also the keys and values of everything before those tokens.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from conftuner_trl.engine.budgets import PASS_TOKENS, pass_tokens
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

# For each row of a batch, indices into that row.
Positions = Sequence[Sequence[int]]
# A batch in which a row departs early from the expected prefix needs a shorter one. This many of those are kept.
_KEPT_PREFIXES = 8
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
        prefix: tokens that rows are expected to start with.
        invocation_length: for an activated LoRA, how many of a row's last tokens invoke it. Otherwise 0.
        budget: bytes of frozen states to keep. Rows beyond it are recomputed at each use.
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
        self.pass_tokens = PASS_TOKENS if sharded else pass_tokens(model)
        self.layers = list(decoder_layers(model))
        # PEFT runs the trained copy of a module before the invocation too, though answering ran the original.
        differs = invocation_length and getattr(getattr(model, "active_peft_config", None), "modules_to_save", None)
        self.reuse = reuse if reuse and self.packed and not differs else Reuse()
        depth = frozen_depth(model) if hasattr(model, "peft_config") or not self.reuse.depth else self.reuse.depth
        self._skips_layers = self.packed and not sharded
        self.depth = depth if self._skips_layers else 0
        self.cache = (self.reuse.depth in (None, self.depth) and self.reuse.frozen) or FrozenCache(budget)
        self._has_frozen_states = self.packed and bool(self.depth or invocation_length)
        self._prefixes: dict[tuple[int, ...], FrozenStates] = {}

    def cost(self, row: TokenTree, first_read: int | None = None) -> int:
        """About how many positions a row adds to a batch that reads it from `first_read` on, or else from the cue."""
        if not self.packed:
            return len(row.tokens) * max(1, len(row.branches) - 1)
        store, start, end = self.reuse.store, len(self.prefix), self._invocation_start(row)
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
            self.cache.keep_only({_key(self.prefix, row) for row in rows})

    def has_read(self, row: TokenTree) -> bool:
        """Whether an earlier pass has kept the row's frozen states."""
        return bool(self._in_memory(self.prefix, row))

    def share_prefixes(self, prompts: Sequence[Sequence[int]]) -> None:
        """Prefill `reuse.store`, if there is one, with each long passage that some prompts share after the prefix."""
        if self.reuse.store and len(prompts) > 1:
            prefix = self._prefix_states(tuple(commonprefix([self.prefix, *map(list, prompts)]))).key_values
            if prefix is None:  # an empty one still has a shape
                prefix = prefill(self.model, (), **self._adapter_on_last([0]))
            self.reuse.store.prefill_stems(self.model, prefix, prompts, **self._adapter_on_last([0]))

    def batches(self, rows: Sequence[TokenTree], first_read: Sequence[int | None] = ()) -> Iterator[list[int]]:
        """The rows' indices, in batches for passes without gradients. `first_read` is as for `cost`."""
        if self.packed and not (self.reuse.store or self.invocation_length or first_read):
            # With a plain LoRA, neighbours in a batch compute their shared prefix once.
            return batches_by_prefix([row.after(len(self.prefix)) for row in rows], self.pass_tokens)
        return batches(list(map(self.cost, rows, first_read or [None] * len(rows))), self.pass_tokens)

    def freeze_below(self, depth: int, rows: Sequence[TokenTree] = (), desc: str | None = None) -> None:
        """With a plain LoRA, treat the lowest `depth` layers as frozen from now on, and cache their output.

        Any of the `rows` that are cached at a lower depth continue from there, so no layer reads them twice.
        """
        if not self._skips_layers or depth == self.depth:
            return
        prefix = tuple(self.prefix)
        self._prefixes.clear()
        kept = {_key(prefix, row): row for row in rows if depth > self.depth and self._in_memory(prefix, row)}
        self.cache.keep_only(kept)
        rows = list(kept.values())
        try:
            for batch in tqdm(list(self.batches(rows)), desc, disable=not desc, mininterval=1):
                some = [rows[i] for i in batch]
                self._keep_outputs(depth, prefix, some, self._frozen_states(prefix, some))
        except BaseException:
            self.cache.clear()  # it has states of both depths
            raise
        self._prefixes.clear()
        self.depth, self._has_frozen_states = depth, bool(depth)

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

    def _frozen_states(self, prefix: tuple[int, ...], rows: Sequence[TokenTree]) -> list[FrozenStates]:
        """Each row's frozen states, from the cache or computed now."""
        found = {i: states for i, row in enumerate(rows) if (states := self._in_memory(prefix, row))}
        if missing := [i for i in range(len(rows)) if i not in found]:
            found |= zip(missing, self._compute_frozen_states(prefix, [rows[i] for i in missing]), strict=True)
        return [found[i].to(self.model.device) for i in range(len(rows))]

    def _compute_frozen_states(self, prefix: tuple[int, ...], rows: Sequence[TokenTree]) -> list[FrozenStates]:
        if self.invocation_length:
            return self._packed_base_pass(prefix, rows, [[len(row) - 1] for row in rows], [], ())[1]
        return self._keep_outputs(self.depth, prefix, rows, ())

    @torch.no_grad()
    def _keep_outputs(
        self, depth: int, prefix: tuple[int, ...], rows: Sequence[TokenTree], frozen: Sequence[FrozenStates]
    ) -> list[FrozenStates]:
        """Cache what leaves the lowest `depth` layers for each row, starting from any `frozen` states of theirs."""
        own = [row.after(len(prefix)) for row in rows]
        trees, places, repeated = grafted(own, [[len(row) - 1] for row in own])
        past = PastKeyValues(self._prefix_states(prefix).key_values)
        packed, start = Packed([], trees, self.model.device, past), joined_states(frozen, repeated)
        with (
            skipping([] if start is None else self.layers[: self.depth], start),
            skipping(self.layers[depth:]),
            feeding_forward_in_parts(self.layers, packed.tokens.shape[1]),
            only_logits_of(self.model, [0]),
            outputs_of(self.layers, [depth - 1]) as outputs,
        ):
            packed.run(self.model, places)
        parts = outputs[depth - 1][0].split([len(row) - count for row, count in zip(own, repeated, strict=True)])
        found, stem = [], parts[0]
        for row, part, count in zip(rows, parts, repeated, strict=True):
            stem = stem if count else part
            found.append(FrozenStates(torch.cat([stem[:count], part])))
            self.cache.replace(_key(prefix, row), found[-1])
        return found

    def _in_memory(self, prefix: Sequence[int], row: TokenTree) -> FrozenStates | None:
        return self.cache.get(_key(prefix, row))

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
        if not prefix:
            return FrozenStates()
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
        earlier = PastKeyValues(shared.key_values, [past.key_values for past in stored])
        adapted_layers = range(self.depth, len(self.layers)) if self.invocation_length else range(0)
        packed = Packed([], own, self.model.device, earlier, adapted_layers)
        known, adapter_off = [past.hidden for past in stored], self._adapter_on_last([0])
        adapted = [
            range(self._invocation_start(row) if self.invocation_length else len(prefix), len(row)) for row in rows
        ]
        firsts = [
            min([span.start, *at]) - start for span, at, start in zip(adapted, hidden_at or keep, starts, strict=True)
        ]
        logits, hidden = run_continued(self.model, packed, known, read, shifted(keep, starts), firsts, **adapter_off)

        def outputs(i: int, layer: int, positions: Iterable[int]) -> Tensor:
            """Row `i`'s outputs of `layer` at `positions`, indexed from its end since the first may be absent."""
            states = hidden[i]
            assert states is not None
            return states[[position - len(rows[i]) for position in positions], read.index(layer)]

        key_values = packed.recorded if self.invocation_length else None
        frozen = []
        for i, (row, past, start) in enumerate(zip(rows, stored, packed.starts, strict=False)):
            before = None if key_values is None else key_values[start : start + self._invocation_start(own[i])]
            if before is not None and past.key_values is not None:
                before = torch.cat([past.key_values[:, self.depth :].to(before), before])
            frozen.append(FrozenStates(outputs(i, self.depth - 1, adapted[i]) if self.depth else None, before))
            if self._has_frozen_states:
                self.cache.add(_key(prefix, row), frozen[-1])
        picked = {layer: torch.cat([outputs(i, layer, at) for i, at in enumerate(hidden_at)]) for layer in layers}
        return BaseOutput(logits, picked), frozen

    def _stored(self, row: TokenTree, start: int, first_read: int, has_outputs: bool) -> FrozenStates:
        """The row's states from token `start` on that generation left in `reuse.store`, and that a pass can skip.

        They end before the adapter's invocation, and by `first_read` unless the store `has_outputs` of layers too.
        """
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


def shifted(positions: Positions, starts: Sequence[int]) -> Positions:
    """Re-index each row's `positions` for that row without the tokens before its entry in `starts`."""
    return [[i - start for i in indices] for indices, start in zip(positions, starts, strict=True)]


def _key(prefix: Sequence[int], row: TokenTree) -> tuple[int, ...]:
    return (len(prefix), len(row.tokens), *row.flat())
