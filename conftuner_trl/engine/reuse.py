"""What passes over the same rows share, so that a later one needn't compute it again."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from conftuner_trl.engine.frozen import FrozenCache, FrozenStates
from conftuner_trl.engine.key_value_store import KeyValueStore
from conftuner_trl.engine.packing import TokenTree
from conftuner_trl.engine.state_files import StateFiles


@dataclass(frozen=True)
class Reuse:
    """Where a model's states are kept between answering, training and rating. By default, nowhere.

    All but `store` are for an activated LoRA, which can't change a reply's states.

    Attributes:
        store: the keys and values of what was just answered.
        files: each row's frozen states and features, on disk.
        depth: the lowest layer that the adapter will be on, for passes of the base model before it has one.
        frozen: the frozen states in main memory, for a job that keeps none on disk.
    """

    store: KeyValueStore | None = None
    files: StateFiles | None = None
    depth: int = 0
    frozen: FrozenCache | None = None

    def save_states(self, row: TokenTree, depth: int, prefix: FrozenStates, states: FrozenStates) -> None:
        """Keep a row's frozen states. Those of its prefix are kept once for all the rows that have it."""
        if self.files:
            start = prefix.past_length
            if prefix.key_values is not None:
                self.files.save(["prefix", depth, row.tokens[:start]], {"key_values": prefix.key_values[:, depth:]})
            parts = {name: part for name, part in vars(states).items() if part is not None}
            self.files.save(_key(row, depth), parts | {"start": torch.tensor(start)})

    def has_states(self, row: TokenTree, depth: int) -> bool:
        """Whether a row's frozen states are on disk."""
        return bool(self.files and self.files.has(_key(row, depth)))

    def load_states(self, row: TokenTree, depth: int, prefix: Sequence[int]) -> FrozenStates | None:
        """A row's frozen states after this `prefix`, which may differ from the one that they were saved after."""
        if not self.files or not (saved := self.files.load(_key(row, depth))):
            return None
        start, key_values = int(saved["start"]), saved["key_values"]
        if start <= len(prefix):
            return FrozenStates(saved.get("hidden"), key_values[len(prefix) - start :])
        if earlier := self.files.load(["prefix", depth, row.tokens[:start]]):
            return FrozenStates(saved.get("hidden"), torch.cat([earlier["key_values"][len(prefix) :], key_values]))
        return None


def _key(row: TokenTree, depth: int) -> list[object]:
    return ["states", depth, row.tokens, row.branches]
