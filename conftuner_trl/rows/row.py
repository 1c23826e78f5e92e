"""One reply as tokens and labels. Training and rating both use these."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from conftuner_trl.rows.origins import Origin

_FEWEST_TASKS = 3


@dataclass(frozen=True)
class Part:
    """A span of a reply that has a grade and a rating of its own: a field of its JSON, or a sentence.

    Attributes:
        name: its key, or its path if it is nested. A sentence has none.
        cue_ids: the tokens that ask for its confidence. They follow the cue of the whole reply. A sentence has none:
            its last token asks.
        start: the index in the reply of its value's first token.
        stop: the index after its last. For a field that the reply leaves out, the two span the whole reply.
        correct: its label, if it has one.
    """

    name: str
    cue_ids: tuple[int, ...]
    start: int
    stop: int
    correct: bool | None = None


@dataclass(frozen=True)
class LabelledRow:
    """A conversation and its reply. It has a *confidence position* for the whole reply, and then one for each part.

    Attributes:
        prompt_ids: the conversation's tokens.
        answer_ids: the reply's, and one more that the cue follows: a line break, or under an application's own prompt
            the end token.
        correct: the whole reply's label, or None if nobody has graded it.
        parts: its fields or its sentences.
        group: alike for rows that are not independent evidence.
        task: the set of questions that it is from.
        origin: its label source, such as given by the user, graded or made up.
        weight: how much its confidence counts in the loss.
    """

    prompt_ids: tuple[int, ...]
    answer_ids: tuple[int, ...]
    correct: bool | None
    parts: tuple[Part, ...] = ()
    group: str | None = None
    task: str | None = None
    origin: Origin = Origin.GIVEN
    weight: float = 1.0

    def labels(self) -> list[float]:
        """The labels of the whole reply and then of each part: 1 if right, 0 if wrong, NaN if ungraded."""
        grades = [self.correct, *(part.correct for part in self.parts)]
        return [float("nan" if grade is None else grade) for grade in grades]

    def to_dict(self) -> dict[str, Any]:
        """The row as plain lists and dicts, for a `Dataset`."""
        lists = {"prompt_ids": list(self.prompt_ids), "answer_ids": list(self.answer_ids)}
        return vars(self) | lists | {"parts": list(map(asdict, self.parts)), "origin": self.origin.value}

    @classmethod
    def from_dict(cls, row: Mapping[str, Any]) -> "LabelledRow":
        """Rebuild a row from the result of `to_dict`."""
        parts = tuple(Part(**part | {"cue_ids": tuple(part["cue_ids"])}) for part in row["parts"])
        tokens = tuple(row["prompt_ids"]), tuple(row["answer_ids"])
        return cls(*tokens, row["correct"], parts, row["group"], row["task"], Origin(row["origin"]), row["weight"])


def row_tasks(rows: Sequence[LabelledRow]) -> list[int] | None:
    """A number for each row's task, if enough tasks have labels that each can be left out in turn."""
    tasks = list(dict.fromkeys(row.task for row in rows if row.origin.is_evidence))
    numbers = {task: number for number, task in enumerate(tasks)}
    return [numbers.get(row.task, len(tasks)) for row in rows] if len(tasks) >= _FEWEST_TASKS else None


def row_groups(rows: Sequence[LabelledRow]) -> list[int]:
    """A number for each row, alike for those that have the same group or, without one, the same prompt."""
    numbers: dict[object, int] = {}
    return [numbers.setdefault(row.group or row.prompt_ids, len(numbers)) for row in rows]
