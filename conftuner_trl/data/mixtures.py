"""`general`: the mixture that each base model's recipe trains on. It runs from very easy to unanswerable."""

from collections.abc import Sequence
from typing import Any

GENERAL = "general"
# The first set's prompt is the one that a run uses and saves. `everyday` is asked bare.
GENERATED: list[dict[str, Any]] = [
    {"path": "everyday", "max_samples": 450},
    {"path": "invented_passages", "max_samples": 220},
]
_PUBLIC: list[dict[str, Any]] = [
    {"path": "triviaqa", "max_samples": 600},
    {"path": "hotpotqa", "max_samples": 400},
    {"path": "allenai/ai2_arc", "name": "ARC-Easy", "max_samples": 300},
    {"path": "allenai/ai2_arc", "name": "ARC-Challenge", "max_samples": 300},
    {"path": "allenai/openbookqa", "name": "main", "question_column": "question_stem", "max_samples": 300},
    {"path": "tau/commonsense_qa", "max_samples": 300},
    {"path": "google/boolq", "max_samples": 300},
    {"path": "rajpurkar/squad", "max_samples": 300},
    {"path": "gsm8k", "max_samples": 300, "answers_per_question": 4},
]
SMALL_TALK: dict[str, Any] = {"path": "small_talk", "max_samples": 200}


def capped(entries: Sequence[dict[str, Any]], most: int | None) -> list[dict[str, Any]]:
    """The entries, each with at most that many rows."""
    return [entry | {"max_samples": min(entry["max_samples"], most or entry["max_samples"])} for entry in entries]


def with_mixture(train: list[Any], unlabelled: list[Any], most: int | None) -> tuple[list[Any], list[Any]]:
    """`train_data` and `unlabelled_data`, with the mixture's sets in place of its name."""
    if GENERAL not in train:
        return train, unlabelled
    at = train.index(GENERAL)
    return [*train[:at], *capped(GENERATED + _PUBLIC, most), *train[at + 1 :]], unlabelled + capped([SMALL_TALK], most)
