"""What passes over the same rows share, so that a later one needn't compute it again."""

from dataclasses import dataclass

from torch import Tensor

from conftuner_trl.engine.frozen import FrozenCache
from conftuner_trl.engine.key_value_store import KeyValueStore


@dataclass(frozen=True)
class Reuse:
    """Where a model's states are kept between answering, training and rating. By default, nowhere.

    Attributes:
        store: the keys and values of the prompts and replies that were just generated.
        frozen: the states of each row that has been read, for an activated LoRA, which can't change them.
        depth: the lowest layer that the adapter will be on, if passes of the base model come before it has one.
        read_ahead: level logits of sentences rated before their reply ended, by a fingerprint of the tokens so far.
    """

    store: KeyValueStore | None = None
    frozen: FrozenCache | None = None
    depth: int | None = None
    read_ahead: dict[str, Tensor] | None = None
