"""The activations that an adapter can't change, kept so that each epoch needn't compute them again."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conftuner_trl.engine.continuing import run_continued
from conftuner_trl.engine.layers import decoder_layers
from conftuner_trl.engine.packing import Packed, TokenTree
from conftuner_trl.engine.transfers import HOST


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

    def to(self, device: torch.device | None = None, copy: bool = False) -> "FrozenStates":
        """These states, on any other `device`. With `copy`, they don't hold on to the batch that they are slices of."""
        parts = self.hidden, self.key_values
        return FrozenStates(
            *(None if p is None else p.to(device or p.device, copy=copy and _is_small_part(p)) for p in parts)
        )


def _is_small_part(tensor: Tensor) -> bool:
    return tensor.nbytes < 0.95 * tensor.untyped_storage().nbytes()


def joined_states(states: Sequence[FrozenStates], skipped: Sequence[int] = ()) -> Tensor | None:
    """The [1, tokens, size] hidden states of rows in turn, less each one's `skipped` first tokens, if they have any."""
    pairs = zip(states, skipped or [0] * len(states), strict=False)
    parts = [own.hidden[count:] for own, count in pairs if own.hidden is not None]
    return torch.cat(parts)[None] if parts else None


class FrozenCache:
    """Rows' frozen states. They stay on a card while it has room, then go to main memory, and then are not kept.

    Attributes:
        budget: the most bytes in main memory, which on a CPU or an Apple chip is all that there is.
        card_budget: the most bytes on a card.
        features: for rows whose states are kept, the `RowFeatures` from the same pass.
    """

    def __init__(self, budget: int) -> None:
        self.budget, self.card_budget = budget, 0
        self.clear()

    def clear(self) -> None:
        """Forget everything."""
        self.used = self.used_on_card = 0
        self.features: dict[Any, Any] = {}
        self._states: dict[tuple[int, ...], FrozenStates] = {}
        self._on_card: set[tuple[int, ...]] = set()

    def get(self, key: tuple[int, ...]) -> FrozenStates | None:
        """The states kept under `key`, if any."""
        return self._states.get(key)

    def add(self, key: tuple[int, ...], states: FrozenStates) -> None:
        """Keep the states if there is room."""
        if key in self._states or not self.budget:
            return
        if self.card_budget and self.used_on_card + states.nbytes <= self.card_budget:
            self._states[key] = states.to(copy=True)
            self._on_card.add(key)
            self.used_on_card += states.nbytes
        elif self.used + states.nbytes <= self.budget:
            self._states[key] = states.to(HOST if self.card_budget else None, copy=True)
            self.used += states.nbytes

    def replace(self, key: tuple[int, ...], states: FrozenStates) -> None:
        """Keep the states in place of any others under `key`."""
        self._drop(key)
        self.add(key, states)

    def keep_only(self, keys: Container[tuple[int, ...]]) -> None:
        """Forget the states under any other key."""
        for key in [key for key in self._states if key not in keys]:
            self._drop(key)

    def _drop(self, key: tuple[int, ...]) -> None:
        size = self._states.pop(key, FrozenStates()).nbytes
        if key in self._on_card:
            self._on_card.remove(key)
            self.used_on_card -= size
        else:
            self.used -= size


@torch.no_grad()
def prefill(model: Any, tokens: Sequence[int], layers: Sequence[int] = (), **kwargs: Any) -> FrozenStates:
    """A sequence's keys and values, and the [tokens, layers, size] outputs of any `layers`."""
    # One token more, since the sequence may be empty.
    packed = Packed([], [TokenTree([*tokens, 0])], model.device, record=range(len(decoder_layers(model))))
    _, (hidden,) = run_continued(model, packed, [None], layers, [[0]], **kwargs)
    return FrozenStates(None if hidden is None else hidden[:-1], packed.recorded[:-1])
