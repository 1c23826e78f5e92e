"""The plain path: whole sequences in a padded batch, for any architecture and attention kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from conftuner_trl.engine.attention import without_cudnn
from conftuner_trl.engine.packing import TokenTree


class Padded:
    """A padded batch with `Packed`'s `run` and `pick`. Each leaf of a row's branches becomes a sequence of its own."""

    def __init__(self, rows: Sequence[TokenTree], device: torch.device) -> None:
        sequences: list[Tensor] = []
        self.row_of: list[int] = []
        self._places: list[dict[int, tuple[int, int]]] = []
        for number, row in enumerate(rows):
            tokens, parents = torch.tensor(row.flat()), row.parents()
            places: dict[int, tuple[int, int]] = {}
            for leaf in reversed(range(len(row.tokens) - 1, len(row))):
                if leaf not in places:
                    path = [leaf]
                    while parents[path[-1]] >= 0:
                        path.append(parents[path[-1]])
                    path.reverse()
                    places |= {index: (len(sequences), place) for place, index in enumerate(path)}
                    sequences.append(tokens[path])
                    self.row_of.append(number)
            self._places.append(places)
        self.tokens = pad_sequence(sequences, batch_first=True).to(device)
        self.mask = pad_sequence([torch.ones_like(sequence) for sequence in sequences], batch_first=True).to(device)

    def _locate(self, keep: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        pairs = [places[index] for places, indices in zip(self._places, keep, strict=True) for index in indices]
        sequences, positions = self.tokens.new_tensor(pairs).T
        return sequences, positions

    def pick(self, states: Tensor, keep: Sequence[Sequence[int]]) -> Tensor:
        """The [kept, size] vectors at the `keep` positions of a layer's hidden `states`."""
        return states[self._locate(keep)]

    def run(self, model: Any, keep: Sequence[Sequence[int]], **kwargs: Any) -> Tensor:
        """[kept, vocabulary] logits. `keep` lists, for each row, indices into that row."""
        sequences, positions = self._locate(keep)
        wanted = torch.zeros_like(self.mask, dtype=torch.bool)
        wanted[sequences, positions] = True
        inputs = {"input_ids": self.tokens, "attention_mask": self.mask, "use_cache": False}
        with without_cudnn():
            logits = model(**inputs, logits_to_keep=wanted, **kwargs).logits
        if logits.shape[:-1] == wanted.shape:  # an architecture without `logits_to_keep`
            return logits[sequences, positions]
        return logits.flatten(0, -2)[(wanted.flatten().cumsum(0) - 1).view_as(wanted)[sequences, positions]]
