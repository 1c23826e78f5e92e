"""Keep the training questions and the evaluation questions apart."""

import random
from collections.abc import Sequence

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.groups import group_numbers
from conftuner_trl.records import Record, whole_question, without


def sample(records: list[Record], count: int | None, seed: int) -> list[Record]:
    """At most `count` records, drawn at random, in their original order."""
    if count is None or count >= len(records):
        return records
    return [records[i] for i in sorted(random.Random(seed).sample(range(len(records)), count))]


def split_by_question(
    records: list[Record], eval_share: float, seed: int, source: str = "train_data"
) -> tuple[list[Record], list[Record]]:
    """Training and evaluation records. All rows of one group fall on the same side. Errors name `source`."""
    numbers, first_questions = group_numbers(records), dict[int, tuple[str, ...]]()
    for number, record in zip(numbers, records, strict=True):
        first_questions[number] = min(whole_question(record), first_questions.get(number, whole_question(record)))
    groups = sorted(first_questions, key=first_questions.__getitem__)  # so that the rows' order doesn't matter
    if len(groups) < 2:
        raise ConfTunerError(
            f"{source} holds a single question, chat or document, so none can be held out. Add more, give eval_data, "
            "or name the column that tells independent rows apart with --group_column."
        )
    count = min(max(1, round(eval_share * len(groups))), len(groups) - 1)
    held_out = set(random.Random(seed).sample(groups, count))
    return (
        [record for record, number in zip(records, numbers, strict=True) if number not in held_out],
        [record for record, number in zip(records, numbers, strict=True) if number in held_out],
    )


def overlap(train: Sequence[Record], evaluation: Sequence[Record]) -> list[bool]:
    """For each training record, whether its question is also evaluated."""
    evaluated = set(map(whole_question, evaluation))
    return [whole_question(record) in evaluated for record in train]


def related(train: Sequence[Record], evaluation: Sequence[Record]) -> list[bool]:
    """For each training record, whether a row of its group is evaluated."""
    names = {record.get("row_group") for record in evaluation}
    if all(record.get("row_group") for record in train) and None not in names:
        return [record["row_group"] in names for record in train]
    # Where one side names no groups, only the rows' text can join the two.
    rows = [without(record, "row_group") for record in (*train, *evaluation)]
    numbers = group_numbers(rows, [0] * len(train) + [1] * len(evaluation))
    evaluated, names = set(numbers[len(train) :]), names - {None}
    return [number in evaluated or row.get("row_group") in names for number, row in zip(numbers, train, strict=False)]
