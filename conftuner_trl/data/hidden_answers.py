"""Tell accepted answers from the placeholders that a benchmark puts in their place, as in most test splits."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from conftuner_trl.data.cells import read_references
from conftuner_trl.data.columns import Columns, Found
from conftuner_trl.data.files import Table, column_key
from conftuner_trl.errors import ConfTunerError

# So few rows may all have the real answer -1.
_BY_CHANCE = 3


class HiddenAnswersError(ConfTunerError):
    """No row of a table has an accepted answer. Another split of the same dataset may."""


def _placeholders(column: str, cells: Sequence[Any]) -> set[str]:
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


def answer_reader(
    table: Table, found: Found, source: str, required: Collection[str], columns: Columns
) -> Callable[[Any], list[str]]:
    """How to read a cell of accepted answers, leaving out placeholders. Required answers can't all be hidden."""
    names = found.get("references", [])
    given = [row[name] for _, row in table for name in names if name in row]
    hidden = _placeholders(names[0], given) if names else set()

    def read(cell: Any) -> list[str]:
        return [answer for answer in read_references(cell, columns.answer_separator) if answer not in hidden]

    try:
        is_hidden = names and "references" in required and not any(map(read, given))
    except ConfTunerError:  # reading the rows names the cell
        return read
    if is_hidden:
        raise HiddenAnswersError(
            f"{source} has no accepted answers: its column {names[0]!r} is {min(hidden, default='empty')} in every "
            "row, as in a test split with hidden answers. Use a labelled split, or name another with --answer_column."
        )
    return read
