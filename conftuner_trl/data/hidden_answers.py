"""Tell accepted answers from the placeholders that a benchmark puts in their place, as in most test splits."""

from collections.abc import Sequence
from typing import Any

from conftuner_trl.data.cells import read_references
from conftuner_trl.data.files import column_key
from conftuner_trl.errors import ConfTunerError

# So few rows may all have the real answer -1.
_BY_CHANCE = 3


class HiddenAnswersError(ConfTunerError):
    """No row of a table has an accepted answer. Another split of the same dataset may."""


def placeholders(column: str, cells: Sequence[Any]) -> set[str]:
    """The values in a column of accepted answers that mean "no answer".

    `<unk>` or -1 is one if the column holds nothing else. Among the class numbers 0, 1, 2 and so on, -1 is one too.
    Beside any other answers it is a real answer, such as a sum's, or a class of -1, 0 and 1.
    """
    try:
        answers = {answer for cell in cells for answer in read_references(cell)}
    except ConfTunerError:  # reading the rows names the cell
        return set()
    minus_one, is_class = answers & {"-1", "-1.0"}, "label" in column_key(column).split("_")
    others = {answer.removesuffix(".0") for answer in answers - minus_one}
    if answers == {"<unk>"} or (not others and (is_class or len(cells) > _BY_CHANCE)):
        return answers
    return minus_one if is_class and len(others) > 2 and others == set(map(str, range(len(others)))) else set()
