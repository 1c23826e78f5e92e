"""The activations that an adapter can't change, kept so that each epoch needn't compute them again."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conftuner_trl.engine.continuing import run_continued
from conftuner_trl.engine.layers import decoder_layers
from conftuner_trl.engine.packing import Packed, TokenTree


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
        """These states on `device`. With `copy`, they don't hold on to the batch that they were sliced from."""
        parts = self.hidden, self.key_values
        return FrozenStates(*(None if p is None else p.to(device, copy=copy and _is_small_part(p)) for p in parts))


def _is_small_part(tensor: Tensor) -> bool:
    return tensor.nbytes < 0.95 * tensor.untyped_storage().nbytes()


def joined_states(states: Sequence[FrozenStates], skipped: Sequence[int] = ()) -> Tensor | None:
    """The [1, tokens, size] hidden states of rows in turn, less each one's `skipped` first tokens, if they have any."""
    pairs = zip(states, skipped or [0] * len(states), strict=False)
    parts = [own.hidden[count:] for own, count in pairs if own.hidden is not None]
    return torch.cat(parts)[None] if parts else None


class FrozenCache:
    """Rows' frozen states, on `device`. Once `budget` bytes are used, further rows are not kept.

    Attributes:
        features: for rows whose states are kept, the `RowFeatures` from the same pass.
    """

    def __init__(self, budget: int, device: torch.device | str = "cpu") -> None:
        self.budget, self.device = budget, device
        self.clear()

    def clear(self) -> None:
        """Forget everything."""
        self.used = 0
        self.features: dict[Any, Any] = {}
        self._states: dict[tuple[int, ...], FrozenStates] = {}

    def get(self, key: tuple[int, ...]) -> FrozenStates | None:
        """The states kept under `key`, if any."""
        return self._states.get(key)

    def add(self, key: tuple[int, ...], states: FrozenStates) -> None:
        """Keep the states if there is room."""
        if key not in self._states and self.used + states.nbytes <= self.budget:
            self._states[key] = states.to(self.device, copy=True)
            self.used += states.nbytes

    def replace(self, key: tuple[int, ...], states: FrozenStates) -> None:
        """Keep the states in place of any others under `key`."""
        self.used -= self._states.pop(key, FrozenStates()).nbytes
        self.add(key, states)

    def keep_only(self, keys: Container[tuple[int, ...]]) -> None:
        """Forget the states under any other key."""
        self._states = {key: states for key, states in self._states.items() if key in keys}
        self.used = sum(states.nbytes for states in self._states.values())


@torch.no_grad()
def prefill(model: Any, tokens: Sequence[int], **kwargs: Any) -> Tensor:
    """The [tokens, layers, 2, heads, size] keys and values of a sequence."""
    # One token more, since the sequence may be empty.
    packed = Packed([], [TokenTree([*tokens, 0])], model.device, record=range(len(decoder_layers(model))))
    run_continued(model, packed, [None], [], [[0]], **kwargs)
    return packed.recorded[:-1]
