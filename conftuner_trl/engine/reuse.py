"""What passes over the same rows share, so that a later one needn't compute it again."""

from dataclasses import dataclass

from torch import Tensor

from conftuner_trl.engine.frozen import FrozenCache
from conftuner_trl.engine.key_value_store import KeyValueStore


@dataclass(frozen=True)
class Reuse:
    """Where a model's states are kept between answering, training and rating. By default, nowhere.

    Attributes:
        store: the keys and values of what was just answered.
        frozen: for an activated LoRA, which can't change a reply's states, those of each row that has been read.
        depth: the lowest layer that the adapter will be on, if passes of the base model come before it has one.
        read_ahead: the logits at each slot that was read ahead, by a fingerprint of the tokens before it.
    """

    store: KeyValueStore | None = None
    frozen: FrozenCache | None = None
    depth: int | None = None
    read_ahead: dict[str, Tensor] | None = None
