"""Quick tests for whether a table is an exported log, or plain enough that the reader of logs has nothing to add."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from conftuner_trl.data.cells import read_grade
from conftuner_trl.data.columns import USUAL_NAMES
from conftuner_trl.data.files import Table, column_key
from conftuner_trl.data.messages import is_chat, openai_turns
from conftuner_trl.data.paths import opened
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.records import Record

THUMB = re.compile(r"thumb|vote|like|^up$|^down$|👍|👎")
# Columns that say what the label beside them scores.
METRIC_KEYS = ("metric", "metric_name", "score_name", "evaluator")
# Text is prose from this many words, or in a script without spaces, characters. A source needs half the words.
PROSE_WORDS, PROSE_CHARACTERS = 6, 40
_PLAIN_GRADES = {"correct", "is_correct", "correctness", "label", "grade"}
# What a run or a grader adds to a row.
_OUR_KEYS = set(Record.__annotations__) - set(USUAL_NAMES)
# Only a log has such columns. It may also have the second kind, and so may a quiz.
_OF_A_LOG = re.compile(
    r"^(?:served_at|(?:trace|span|request|observation)_?id|latency.*|usage|.*_tokens|finish_reason)$"
)
_OF_A_LOG_OR_QUIZ = re.compile(r"^(?:model|timestamp|created.*|start_time|session_id|user_id|feedback|correct)$")


def sign_of_a_log(names: Collection[str], answers_are_named_so: bool) -> str | None:
    """The name of a column that marks the file as a log, such as `trace_id`, if it has one.

    If `answers_are_named_so`, as `answer`, the file is likely a quiz, and a `model` or `timestamp` is not enough.
    """
    patterns = [_OF_A_LOG] if answers_are_named_so else [_OF_A_LOG, _OF_A_LOG_OR_QUIZ]
    return next((name for name in names if any(pattern.match(column_key(name)) for pattern in patterns)), None)


def has_plain_grades(table: Table, names: list[str], cells: list[Any]) -> bool:
    """Whether the `cells` of the columns `names` say right or wrong, with no thumb, vote or direction to interpret."""
    return (
        set(map(column_key, names)) <= _PLAIN_GRADES
        and not any(key in row for _, row in table for key in METRIC_KEYS if names)
        and not any(THUMB.search(text) or re.match(r"\s*(?:-1|\{)", text) for text in {str(c).lower() for c in cells})
    )


def may_have_other_text(row: dict[str, Any], taken: Collection[str], ignored: Collection[str]) -> bool:
    """Whether the row has prose outside the columns `taken` and `ignored`, or a vendor's object in a taken one."""
    return any(
        is_chat(opened(cell)) and not openai_turns(opened(cell)) if name in taken else _has_prose(name, cell)
        for name, cell in row.items()
        if name not in _OUR_KEYS and name not in ignored
    )


def _has_prose(name: object, value: Any) -> bool:
    if isinstance(value := opened(value), str):
        is_unspaced = len(value) > PROSE_CHARACTERS and not value.isascii()
        return len(value.split()) >= PROSE_WORDS // 2 or is_unspaced or "previous_response_id" in column_key(name)
    if isinstance(value, dict):
        return any(_has_prose(key, item) for key, item in value.items())
    return isinstance(value, list) and any(_has_prose(name, item) for item in value)


def are_grades(cells: list[Any]) -> bool:
    """Whether some of the cells are grades, and all others are empty."""
    with suppress(ConfTunerError):
        return bool({read_grade(cell) for cell in cells} - {None})
    return False
