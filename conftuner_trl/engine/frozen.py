"""The activations that an adapter can't change, kept so that each epoch needn't compute them again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from conftuner_trl.engine.attention import KeyValue
from conftuner_trl.engine.packing import Packed, PastKeyValues, TokenTree


@dataclass(frozen=True)
class FrozenStates:
    """What training leaves unchanged in one row, or in the prefix that rows share.

    Attributes:
        hidden: [tokens, size] states that enter the lowest adapted layer, for the tokens that the adapter acts on.
            None if that is the first layer. In a `KeyValueStore`, the [tokens, layers, size] outputs of its `layers`.
        key_values: [tokens, layers, 2, heads, size] keys and values of the tokens before an activated LoRA starts.
    """

    hidden: Tensor | None = None
    key_values: Tensor | None = None

    @property
    def nbytes(self) -> int:
        """The memory that the states take."""
        return sum(part.nbytes for part in (self.hidden, self.key_values) if part is not None)

    @property
    def past_length(self) -> int:
        """How many tokens have keys and values."""
        return 0 if self.key_values is None else len(self.key_values)

    def to(self, device: torch.device | str, copy: bool = False) -> "FrozenStates":
        """The same states on `device`. A copy doesn't hold on to the batch that they were sliced from."""
        parts = self.hidden, self.key_values
        return FrozenStates(*(None if part is None else part.to(device, copy=copy) for part in parts))


class FrozenCache:
    """Rows' frozen states in main memory. Once `budget` bytes are used, further rows are not kept."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.clear()

    def clear(self) -> None:
        """Forget everything."""
        self.used = 0
        self._states: dict[tuple[int, ...], FrozenStates] = {}

    def get(self, key: tuple[int, ...]) -> FrozenStates | None:
        """The states kept under `key`, if any."""
        return self._states.get(key)

    def add(self, key: tuple[int, ...], states: FrozenStates) -> None:
        """Keep the states if there is room."""
        if key not in self._states and self.used + states.nbytes <= self.budget:
            self._states[key] = states.to("cpu", copy=True)
            self.used += states.nbytes


def stack_key_values(recorded: dict[int, KeyValue], first_layer: int) -> Tensor:
    """Each layer's [1, heads, tokens, size] keys and values, as one [tokens, layers, 2, heads, size] tensor."""
    pairs = [torch.cat(pair) for layer, pair in sorted(recorded.items()) if layer >= first_layer]
    return torch.stack(pairs).permute(3, 0, 1, 2, 4)


def past_key_values(prefix: FrozenStates, rows: Sequence[Tensor | None] = (), first_layer: int = 0) -> PastKeyValues:
    """What a batch attends to: the prefix in every layer, and any past of each row's own from `first_layer` up."""
    assert prefix.key_values is not None
    past = PastKeyValues(len(prefix.key_values), by_layer(prefix.key_values[None], 0))
    if any(own is not None for own in rows):
        nothing = prefix.key_values[:0, first_layer:]
        pasts = [nothing if own is None else own.to(nothing) for own in rows]
        past.lengths = list(map(len, pasts))
        past.rows = by_layer(pad_sequence(pasts, batch_first=True), first_layer)
    return past


def by_layer(stacked: Tensor, first_layer: int) -> dict[int, KeyValue]:
    """[rows, tokens, layers, 2, heads, size] as each layer's [rows, heads, tokens, size] keys and values."""
    return {layer: (pair[0], pair[1]) for layer, pair in enumerate(stacked.permute(2, 3, 0, 4, 1, 5), first_layer)}


@torch.no_grad()
def prefill(model: Any, tokens: Sequence[int], **kwargs: Any) -> Tensor:
    """The [tokens, layers, 2, heads, size] keys and values of a sequence."""
    packed = Packed([], [TokenTree([*tokens, 0])], model.device, record=True)  # one token more, since it may be empty
    packed.run(model, [[0]], **kwargs)
    return stack_key_values(packed.recorded, 0)[:-1]
