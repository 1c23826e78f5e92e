"""Train without recomputing what the adapter can't change.

That is the output of the layers below the lowest adapted one. With an adapter that starts at the cue, it is also
the keys and values of everything before the cue.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .attention import enable_layouts
from .layers import decoder_layers, frozen_depth, outputs_of, skipping
from .packing import Memory, Packed, Row, shared_length
from .padding import Padded

Keep = Sequence[Sequence[int]]
# "hidden": [tokens, size] that enter the lowest adapted layer. "memory": [tokens, layers, 2, heads, size].
States = dict[str, Tensor]
_Key = tuple[int, ...]


@dataclass
class Observation:
    logits: Tensor
    hidden: dict[int, Tensor]


class Runner:
    """Gives the logits of rows by the fastest way that the model allows. All ways give the same result.

    Args:
        model: the model, not yet wrapped for distribution.
        prefix: tokens that rows are expected to start with.
        cue_length: for an adapter that starts at the cue, how many of a row's last tokens the cue is.
        budget: bytes of frozen states to keep. Rows beyond it are recomputed at each use.
        fast: False for padded batches.
        sharded: whether every process must run every layer, once per step.
    """

    def __init__(
        self, model: Any, prefix: Sequence[int], cue_length: int, budget: int, fast: bool = True, sharded: bool = False
    ) -> None:
        self.model, self.prefix, self.cue_length, self.budget = model, list(prefix), cue_length, budget
        self.packed = fast and not (sharded and cue_length) and enable_layouts(model)
        self.layers = list(decoder_layers(model))
        self.depth = frozen_depth(model) if self.packed and not sharded else 0
        self.reuses = self.packed and bool(self.depth or cue_length)
        self.kept: dict[_Key, States] = {}
        self.used = 0
        self._prefixes: dict[_Key, States] = {}

    def cost(self, row: Row) -> int:
        """About how many positions a row adds to a batch."""
        return len(row) - len(self.prefix) if self.packed else len(row.tokens) * max(1, len(row.branches) - 1)

    def logits(self, wrapped: Any, rows: Sequence[Row], keep: Keep) -> Tensor:
        """[kept, vocabulary] logits with gradients, through the model as `wrapped` for distribution."""
        with self._batch(rows, keep) as (batch, keep, adapter):
            return batch.run(wrapped, keep, **adapter)

    @torch.no_grad()
    def watch(self, rows: Sequence[Row], keep: Keep, modules: Sequence[Any]) -> list[tuple[Tensor, Tensor]]:
        """The [kept, size] input and output of each of the adapted `modules`."""
        seen = {}
        with self._batch(rows, keep) as (batch, keep, adapter), ExitStack() as hooks:

            def record(module: Any, inputs: tuple[Tensor], output: Tensor) -> None:
                seen[module] = batch.pick(inputs[0], keep), batch.pick(output, keep)

            for module in modules:
                hooks.enter_context(module.register_forward_hook(record))
            batch.run(self.model, [indices[:1] for indices in keep], **adapter)
        return [seen[module] for module in modules]

    @contextmanager
    def _batch(self, rows: Sequence[Row], keep: Keep) -> Iterator[tuple[Packed | Padded, Keep, dict[str, Any]]]:
        """The batch to run, `keep` as indices into it, and the adapter's arguments."""
        device = self.model.device
        if not self.packed:
            padded = Padded(rows, device)
            starts = [len(rows[i].tokens) - self.cue_length for i in padded.row_of]
            yield padded, keep, self._adapter([padded.tokens.shape[1] - start for start in starts])
            return
        hidden, memory = None, None
        prefix = list(rows[0].tokens[: min(shared_length([row.tokens for row in rows]), *map(min, keep))])
        if self.reuses:
            prefix = self._prefix_of(rows, keep)
            states = self._states(prefix, rows)
            if self.cue_length:
                memory, prefix = self._memory(self._prefixes[tuple(prefix)], states), []
            else:
                states.insert(0, self._prefixes[tuple(prefix)])
            if self.depth:  # reentrant checkpointing needs an input that asks for gradients
                hidden = torch.cat([row["hidden"] for row in states])[None]
                hidden.requires_grad_(self.model.is_activation_checkpointing)
        starts = [len(row.tokens) - self.cue_length if self.cue_length else len(prefix) for row in rows]
        packed = Packed(prefix, [row.after(start) for row, start in zip(rows, starts, strict=True)], device, memory)
        keep = [[i - start for i in indices] for indices, start in zip(keep, starts, strict=True)]
        with skipping(self.layers[: self.depth], hidden):
            yield packed, keep, self._adapter([packed.tokens.shape[1]])

    def _states(self, prefix: list[int], rows: Sequence[Row]) -> list[States]:
        found = {i: self.kept[key] for i, row in enumerate(rows) if (key := _key(prefix, row)) in self.kept}
        if missing := [i for i in range(len(rows)) if i not in found]:
            with skipping([] if self.cue_length else self.layers[self.depth :]):
                _, states = self._pass(prefix, [rows[i] for i in missing], [[len(rows[i]) - 1] for i in missing], ())
            found |= zip(missing, states, strict=True)
        return [{name: part.to(self.model.device) for name, part in found[i].items()} for i in range(len(rows))]

    @torch.no_grad()
    def observe(self, rows: Sequence[Row], keep: Keep, layers: Iterable[int] = (), watch: Keep = ()) -> Observation:
        """Before training: logits at `keep`, and what leaves `layers` at `watch`. Frozen states are kept on the way."""
        if self.packed:
            prefix = self._prefix_of(rows, keep)
            return self._pass(prefix, rows, keep, layers, watch)[0]
        batch = Padded(rows, self.model.device)
        with outputs_of(self.layers, layers) as hidden:
            logits = batch.run(self.model, keep, **self._adapter([0] * len(batch.row_of)))
        return Observation(logits, {layer: batch.pick(states, watch) for layer, states in hidden.items()})

    def _remember(self, key: _Key, states: States) -> None:
        size = sum(tensor.nbytes for tensor in states.values())
        if key not in self.kept and self.used + size <= self.budget:
            self.kept[key] = {name: tensor.to("cpu", copy=True) for name, tensor in states.items()}
            self.used += size

    def _adapter(self, offsets: list[int]) -> dict[str, Any]:
        """PEFT's argument for how many last positions of each sequence an activated LoRA acts on."""
        return {"alora_offsets": offsets} if self.cue_length else {}

    @torch.no_grad()
    def _prefix_of(self, rows: Sequence[Row], keep: Keep) -> list[int]:
        """The part of the expected prefix that these rows have, with its states computed."""
        starts = (list(row.tokens[: min(indices)]) for row, indices in zip(rows, keep, strict=True))
        prefix = list(commonprefix([self.prefix, *starts]))
        if tuple(prefix) not in self._prefixes:
            # One token more, since a prefix may be empty.
            packed = Packed([], [Row([*prefix, 0])], self.model.device, record=True)
            with outputs_of(self.layers, [self.depth - 1]) as hidden:
                packed.run(self.model, [[0]], **self._adapter([0]))
            states = {"hidden": hidden[self.depth - 1][0, :-1], "memory": _stacked(packed, 0)[:-1]}
            self._prefixes = dict([*list(self._prefixes.items())[:7], (tuple(prefix), states)])
        return prefix

    @torch.no_grad()
    def _pass(
        self, prefix: list[int], rows: Sequence[Row], keep: Keep, layers: Iterable[int], watch: Keep = ()
    ) -> tuple[Observation, list[States]]:
        own = [row.after(len(prefix)) for row in rows]
        memory = Memory(len(prefix), _by_layer(self._prefixes[tuple(prefix)]["memory"][None], 0))
        packed = Packed([], own, self.model.device, memory, record=bool(self.cue_length))
        keep, watch = ([[i - len(prefix) for i in indices] for indices in part] for part in (keep, watch))
        layers = list(layers)
        with outputs_of(self.layers, {*layers, self.depth - 1}) as hidden:
            logits = packed.run(self.model, keep, **self._adapter([0]))
        recorded = _stacked(packed, self.depth) if self.cue_length else None
        everything = []
        for row, part, start in zip(rows, own, packed.starts, strict=False):
            live = start + len(part.tokens) - self.cue_length if self.cue_length else start
            states = {"hidden": hidden[self.depth - 1][0, live : start + len(part)]} if self.depth else {}
            if recorded is not None:
                states["memory"] = recorded[start:live]
            if self.reuses:
                self._remember(_key(prefix, row), states)
            everything.append(states)
        return Observation(logits, {layer: packed.pick(hidden[layer], watch) for layer in layers}), everything

    def _memory(self, prefix: States, rows: Sequence[States]) -> Memory:
        past = [states["memory"] for states in rows]
        return Memory(
            len(prefix["memory"]),
            _by_layer(prefix["memory"][None], 0),
            [len(states) for states in past],
            _by_layer(pad_sequence(past, batch_first=True), self.depth),
        )


def _key(prefix: Sequence[int], row: Row) -> _Key:
    return (len(prefix), *row.flat()[len(prefix) :])


def _stacked(packed: Packed, first_layer: int) -> Tensor:
    """Recorded keys and values as [tokens, layers, 2, heads, size]."""
    pairs = [torch.cat(pair) for layer, pair in sorted(packed.recorded.items()) if layer >= first_layer]
    return torch.stack(pairs).permute(3, 0, 1, 2, 4)


def _by_layer(stacked: Tensor, first_layer: int) -> dict[int, tuple[Tensor, Tensor]]:
    """[rows, tokens, layers, 2, heads, size] as each layer's [rows, heads, tokens, size] keys and values."""
    return {layer: (pair[0], pair[1]) for layer, pair in enumerate(stacked.permute(2, 3, 0, 4, 1, 5), first_layer)}
