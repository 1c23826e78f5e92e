"""The confidence levels that a model can state, and how each is written."""

from dataclasses import dataclass

from conftuner_trl.errors import ConfTunerError

CUE = "Confidence: "


@dataclass(frozen=True)
class Scale:
    """Levels in rising order: `spellings[i]` is the text that means probability `values[i]`."""

    name: str
    spellings: tuple[str, ...]
    values: tuple[float, ...]
    request: str

    def nearest(self, probability: float) -> int:
        """The index of the level closest to `probability`."""
        return min(range(len(self.values)), key=lambda i: abs(self.values[i] - probability))

    def write(self, probability: float) -> str:
        """The confidence line that states `probability`."""
        return CUE + self.spellings[self.nearest(probability)]


def _percent(name: str, levels: list[int], digits: int) -> Scale:
    spellings = tuple(f"{level:0{digits}d}%" for level in levels)
    return Scale(name, spellings, tuple(level / 100 for level in levels), "from 0% to 100%")


SCALES = {
    scale.name: scale
    for scale in (
        # Two digits always, so that the first one orders the levels: "5%" and "50%" start alike, and greedy
        # decoding would have to choose between them late. Single points only near the ends, where the odds move fast.
        _percent("percent", [*range(10), *range(10, 90, 10), *range(90, 100)], digits=2),
        _percent("0-100", list(range(101)), digits=1),
        Scale("0-9", tuple("0123456789"), tuple(level / 9 for level in range(10)), "as one digit, from 0 to 9"),
        Scale("1-10", tuple(map(str, range(1, 11))), tuple(level / 10 for level in range(1, 11)), "from 1 to 10"),
        Scale("words", ("low", "medium", "high"), (1 / 6, 1 / 2, 5 / 6), "as one word: low, medium or high"),
    )
}


def get_scale(name: str) -> Scale:
    """The scale with that name."""
    if name not in SCALES:
        raise ConfTunerError(f"Unknown confidence scale {name!r}. Choose one of: {', '.join(SCALES)}.")
    return SCALES[name]
