"""Keep the training questions and the evaluation questions apart."""

import random
from collections.abc import Sequence

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.records import Record, question_key


def sample(records: list[Record], count: int | None, seed: int) -> list[Record]:
    """At most `count` records, drawn at random, in their original order."""
    if count is None or count >= len(records):
        return records
    return [records[i] for i in sorted(random.Random(seed).sample(range(len(records)), count))]


def split_by_question(records: list[Record], eval_share: float, seed: int) -> tuple[list[Record], list[Record]]:
    """Training and evaluation records. All rows of one question fall on the same side."""
    keys = [question_key(record) for record in records]
    distinct = sorted(set(keys))
    if len(distinct) < 2:
        raise ConfTunerError("train_data holds a single question, so none can be held out. Add more questions.")
    count = min(max(1, round(eval_share * len(distinct))), len(distinct) - 1)
    held_out = set(random.Random(seed).sample(distinct, count))
    return (
        [record for record, key in zip(records, keys, strict=True) if key not in held_out],
        [record for record, key in zip(records, keys, strict=True) if key in held_out],
    )


def overlap(train: Sequence[Record], evaluation: Sequence[Record]) -> list[bool]:
    """For each training record, whether its question is also evaluated."""
    evaluated = set(map(question_key, evaluation))
    return [question_key(record) in evaluated for record in train]
