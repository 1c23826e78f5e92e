"""Pack a batch into one sequence without padding: the shared prefix once, then each row's own tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor

from conftuner_trl.engine.attention import forward
from conftuner_trl.engine.blocks import Blocks, Span

# A *stem* is a run of leading tokens that only some rows share. One shorter than this is not worth sharing.
SHORTEST_STEM = 32
# A batch's limit, in budgets: of new tokens where rows share a stem, and of all tokens with the stem counted per row.
_ROOM_IF_SHARED, _ROOM_UNGRAFTED = 3, 12


@dataclass(frozen=True)
class TokenTree:
    """A run of tokens, then `branches`: (token, parent) pairs that form a tree hanging from it.

    A parent is an index into `branches`, or counts back into the run from -1, its last token. A tree that
    `stands_apart` is a whole row in a batch whose other rows follow a shared prefix.
    """

    tokens: Sequence[int]
    branches: Sequence[tuple[int, int]] = ()
    stands_apart: bool = False

    def __len__(self) -> int:
        return len(self.tokens) + len(self.branches)

    def after(self, count: int) -> "TokenTree":
        """The tree without its first `count` tokens."""
        return TokenTree(self.tokens[count:], self.branches, self.stands_apart)

    def flat(self) -> list[int]:
        """The run's tokens, then the branches'."""
        return [*self.tokens, *(token for token, _ in self.branches)]

    def parents(self) -> list[int]:
        """The index of the token that each one follows, and -1 for the first."""
        run = len(self.tokens)
        return [*range(-1, run - 1), *(run + parent for _, parent in self.branches)]


def shared_length(sequences: Sequence[Sequence[int]]) -> int:
    """How many leading tokens all sequences share, leaving each at least one of its own."""
    return len(commonprefix([list(sequence[:-1]) for sequence in sequences]))


def shared_prefix(sequences: Sequence[Sequence[int]]) -> list[int]:
    """The leading tokens that all sequences share, leaving each one of its own. Empty for a single sequence."""
    return list(sequences[0][: shared_length(sequences)]) if len(sequences) > 1 else []


def grafted(
    rows: Sequence[TokenTree], keep: Sequence[Sequence[int]]
) -> tuple[list[TokenTree], list[list[int]], list[int]]:
    """Make a row a branch of the one before it where the two share a long prefix, such as a document.

    Returns the trees, `keep` as indices into those, and how many of each row's first tokens are another's.
    """
    trees: list[TokenTree] = []
    places: list[list[int]] = []
    repeated = []
    for row, wanted, following in zip(rows, keep, [*rows[1:], TokenTree(())], strict=True):
        # What is read in a row, or branched from, stays its own.
        shared = (
            min(shared_length([trees[-1].tokens, row.tokens]), *wanted, *row.parents()[len(row.tokens) :])
            if trees and trees[-1].stands_apart == row.stands_apart
            else 0
        )
        # Nothing branches from a branch, so a row that has much more in common with the next one starts a tree.
        is_stem = shared_length([row.tokens, following.tokens]) > 2 * shared
        repeated.append(shared if shared >= SHORTEST_STEM and not is_stem else 0)
        if not repeated[-1]:
            trees.append(row)
            places.append(list(wanted))
            continue
        stem, rest = trees[-1], row.after(shared)
        parents = (len(stem) + parent if parent >= 0 else shared - 1 for parent in rest.parents())
        branches = ((token, parent - len(stem.tokens)) for token, parent in zip(rest.flat(), parents, strict=True))
        trees[-1] = replace(stem, branches=[*stem.branches, *branches])
        places[-1] += (len(stem) + i - shared for i in wanted)
    return trees, places, repeated


def batches(lengths: Sequence[int], tokens: int) -> Iterator[list[int]]:
    """Indices grouped by similar length, longest first, with about `tokens` tokens in each group."""
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__)
    while waiting:
        size = max(1, tokens // max(1, lengths[waiting[-1]]))
        yield [waiting.pop() for _ in range(min(size, len(waiting)))]


def batches_by_prefix(rows: Sequence[TokenTree], tokens: int) -> Iterator[list[int]]:
    """Batches of indices in which rows that share a prefix are neighbours, of about `tokens` tokens once `grafted`."""
    batch: list[int] = []
    new = whole = 0
    for i in sorted(range(len(rows)), key=lambda i: list(rows[i].tokens)):
        shared = shared_length([rows[batch[-1]].tokens, rows[i].tokens]) if batch else 0
        shared *= shared >= SHORTEST_STEM
        new, whole = new + len(rows[i]) - shared, whole + len(rows[i])
        # Another batch would read the shared prefix again, which is worth some more room.
        if batch and (new > tokens * (_ROOM_IF_SHARED if shared else 1) or whole > tokens * _ROOM_UNGRAFTED):
            yield batch
            batch, new, whole = [], len(rows[i]), len(rows[i])
        batch.append(i)
    if batch:
        yield batch


@dataclass
class PastKeyValues:
    """[tokens, layers, 2, heads, size] keys and values that were computed earlier.

    Attributes:
        prefix: those of the tokens that all rows start with.
        rows: for each row, any of its own tokens after those.
        first_layer: the lowest layer that `rows` have.
    """

    prefix: Tensor | None = None
    rows: Sequence[Tensor | None] = ()
    first_layer: int = 0


class Packed:
    """The layout of a packed batch. Its prefix is either given as tokens or already in `past`.

    The keys and values of the layers in `record` are left in `recorded`, as [tokens, layers, 2, heads, size].
    """

    recorded: Tensor

    def __init__(
        self,
        prefix: Sequence[int],
        rows: Sequence[TokenTree],
        device: torch.device,
        past: PastKeyValues | None = None,
        record: range = range(0),
    ) -> None:
        self.past, self.record = past or PastKeyValues(), record
        self.starts = list(accumulate(map(len, rows), initial=len(prefix)))
        self.tokens = torch.tensor([[*prefix, *(token for row in rows for token in row.flat())]], device=device)
        self._pasts = [None if own is None else own.to(device) for own in self.past.rows or [None] * len(rows)]
        self._blocks = Blocks(
            Span(list(range(-1, len(prefix) - 1)), len(prefix), _length(self.past.prefix)),
            [
                Span(row.parents(), len(row.tokens), _length(own), row.stands_apart)
                for row, own in zip(rows, self._pasts, strict=True)
            ],
            device,
        )
        self.positions = self._blocks.positions[None]

    def run(self, model: Any, keep: Sequence[Sequence[int]], **kwargs: Any) -> Tensor:
        """[kept, vocabulary] logits. `keep` lists, for each row, indices into that row."""
        return forward(model, self, self.tokens, self.positions, self._locate(keep), **kwargs)[0]

    def pick(self, states: Tensor, keep: Sequence[Sequence[int]]) -> Tensor:
        """The [kept, size] vectors at the `keep` positions of a layer's hidden `states`."""
        return states[0, self._locate(keep)]

    def _locate(self, keep: Sequence[Sequence[int]]) -> Tensor:
        starts = self.starts[:-1]
        return self.tokens.new_tensor([start + i for start, indices in zip(starts, keep, strict=True) for i in indices])

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """Each token attends to the prefix, to its own row's past, and to its ancestors in the row's tree."""
        new = torch.stack([key[0].transpose(0, 1), value[0].transpose(0, 1)], 1)
        if layer in self.record:
            if layer == self.record.start:
                self.recorded = new.new_empty(len(new), len(self.record), *new.shape[1:])
            self.recorded[:, layer - self.record.start] = new
        prefix = None if self.past.prefix is None else self.past.prefix[:, layer]
        pasts = [None if own is None else own[:, layer - self.past.first_layer] for own in self._pasts]
        return self._blocks.attend(query[0], new, [prefix, *pasts], scale, window)[None]


def _length(key_values: Tensor | None) -> int:
    return 0 if key_values is None else len(key_values)
