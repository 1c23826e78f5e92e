"""Choose among a few possible endings of a text, in one pass."""

from collections import Counter
from collections.abc import Mapping, Sequence

from conftuner_trl.engine.packing import TokenTree


class Endings:
    """A text, with its possible endings as branches. An ending is read only until it parts from all the others.

    Attributes:
        tree: the tokens to run.
        forks: the positions in `tree` where endings may part, which are those whose logits are needed.
    """

    def __init__(self, tokens: Sequence[int], endings: Sequence[Sequence[int]]) -> None:
        self._endings = list(map(tuple, endings))
        starts = Counter(ending[:length] for ending in self._endings for length in range(len(ending)))
        self._shared = [start for start, count in starts.items() if count > 1 or not start]
        branches = [(start[-1], self._shared.index(start[:-1]) - 1) for start in self._shared[1:]]
        self.tree = TokenTree(tokens, branches)
        self.forks = list(range(len(tokens) - 1, len(self.tree)))

    def likeliest(self, logits: Sequence[Mapping[int, float]]) -> int:
        """The index of the ending that greedy decoding among them writes, from their tokens' logits at each fork."""
        written: tuple[int, ...] = ()
        while written in self._shared:
            depth = len(written)
            valid = [ending[depth] for ending in self._endings if ending[:depth] == written and ending != written]
            written += (max(valid, key=logits[self._shared.index(written)].__getitem__),)
        return next(i for i, ending in enumerate(self._endings) if ending[: len(written)] == written)
