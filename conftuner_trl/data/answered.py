"""The checks for a table that already has replies, labels or confidences.

Plain cases are settled here. Where a column may be a vendor's, or its meaning is in doubt, `traffic/logs/` decides.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from conftuner_trl.data.cells import ScaleError, opened, read_grade
from conftuner_trl.data.columns import OUTPUT_KEYS, USUAL_NAMES, Columns, Found
from conftuner_trl.data.files import Table, column_key, filled_cells
from conftuner_trl.data.messages import is_chat, openai_turns
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.records import Record, failures, is_gradable
from conftuner_trl.wings import log_reader

# Each row of a table, with the record that was made of it.
Rows = list[tuple[dict[str, Any], Record]]
THUMB = re.compile(r"thumb|vote|like|^up$|^down$|👍|👎")
# Columns that say what the label beside them scores.
METRIC_KEYS = ("metric", "metric_name", "score_name", "evaluator")
# Text counts as prose from this many words, or characters if it isn't ASCII. A likely document needs half the words.
PROSE_WORDS, PROSE_CHARACTERS = 6, 40
_PLAIN_GRADES = {"correct", "is_correct", "correctness", "label", "grade"}
# Words that can be grades, and that a `label` column more likely has as classes.
_CLASSES = {"yes", "no", "positive", "negative"}
# An API or a chain puts these beside a reply.
_OF_A_RESPONSE = {"stop_reason", "finish_reason", "usage", "source_documents", "inputTextTokenCount"}
# If less than this share of a log's replies have a label, the labelled ones are taken not to be a random sample.
_WHOLLY_LABELLED = 0.9
# What a run or a grader adds to a row.
_OUR_KEYS = set(Record.__annotations__) - set(USUAL_NAMES)


def _are_grades(cells: list[Any]) -> bool:
    """Whether some of the cells are grades, and all others are empty."""
    with suppress(ConfTunerError):
        return bool({read_grade(cell) for cell in cells} - {None})
    return False


def is_verdict(table: Table, free: Found, ends_with_replies: bool) -> bool:
    """Whether `label` says if each reply is right, as in TRL's unpaired preferences, and is no class to predict."""
    replies = filled_cells(table, free.get("completion") or free.get("response") or free.get("output") or [])
    labels = filled_cells(table, free["label"])
    if "completion" in free and all(isinstance(label, bool) for label in labels):
        return True
    # Where the replies are themselves yes or no, the label may be the answer.
    is_answer = not ends_with_replies and 2 * sum(_are_grades([str(r).strip(" .")]) for r in replies) > len(replies)
    return not is_answer and all(_are_grades([label]) and str(label).lower() not in _CLASSES for label in labels)


def check_replies_are_plain(table: Table, source: str, spellings: list[str]) -> None:
    """Refuse a column of objects that could be either JSON replies or wrappers around a reply's text."""
    name = spellings[0]
    for inside in map(opened, filled_cells(table, spellings)):
        if isinstance(inside, dict) and not is_chat(inside):
            keys = [key for key in (*OUTPUT_KEYS, "completion") if isinstance(inside.get(key), str)]
            if _OF_A_RESPONSE.intersection(inside) or (keys and column_key(name) in ("output", "outputs")):
                raise ConfTunerError(
                    f"{source}: the column {name!r} holds objects. Add --response_column {name}.{[*keys, 'KEY'][0]} if "
                    f"that is the reply, or --response_column {name} if the whole object is."
                )


def is_scale(table: Table, spellings: list[str], columns: Columns) -> bool:
    """Whether a column of grades holds scores, such as stars, that can't be read without `correct_from`."""
    for cell in filled_cells(table, spellings):
        try:
            read_grade(cell, columns.correct_from)
        except ConfTunerError as error:
            if isinstance(error, ScaleError):
                return True
    return False


def grade_reader(table: Table, names: list[str], columns: Columns) -> tuple[Callable[[Any], Any], bool, list[str]]:
    """For the columns of labels `names`: how to read a cell, whether they are users' thumbs, and notes to show."""
    cells = [row.get(name) for _, row in table for name in names]
    is_plain = (
        set(map(column_key, names)) <= _PLAIN_GRADES
        and not any(key in row for _, row in table for key in METRIC_KEYS if names)
        and not any(THUMB.search(text) or re.match(r"\s*(?:-1|\{)", text) for text in {str(c).lower() for c in cells})
    )
    if is_plain and not columns.label_means:
        return partial(read_grade, correct_from=columns.correct_from), False, []
    return log_reader("label_meaning:meaning_of")(table, names, cells, columns)


def check_other_columns(rows: Rows, taken: list[str], source: str, columns: Columns, lacks_labels: bool) -> None:
    """Refuse a log if a column that wasn't `taken` may hold the documents behind its replies, or its labels."""
    ignored = columns.ignored()
    passed_over = {*_OUR_KEYS, *ignored}
    cells = (item for row, record in rows if record.get("response") is not None for item in row.items())
    if any(_is_vendors(c) if name in taken else _has_prose(name, c) for name, c in cells if name not in passed_over):
        log_reader("leftovers:check_no_text_is_left")(rows, taken, source, columns)
    if any(record.get("volunteered") and {"trace_id", "traceId"}.intersection(row) for row, record in rows):
        log_reader("leftovers:check_no_thumb_is_copied")(rows, source)
    others = dict.fromkeys(name for row, _ in rows for name in row if name not in (*taken, *ignored))
    if lacks_labels and (graded := [name for name in others if _are_grades([row.get(name) for row, _ in rows])]):
        log_reader("leftovers:check_no_label_is_left")(graded, source)


def _is_vendors(cell: Any) -> bool:
    """Whether the cell holds messages or an API's response in any form but OpenAI's plain messages."""
    return is_chat(opened(cell)) and not openai_turns(opened(cell))


def _has_prose(name: str, cell: Any) -> bool:
    return any(
        is_prose(text, PROSE_WORDS // 2) or "previous_response_id" in column_key(path)
        for path, text in texts_in(cell, str(name))
    )


def is_prose(text: str, fewest_words: int) -> bool:
    """Whether the text has that many words, or is long and in a script that may have no spaces."""
    return len(text.split()) >= fewest_words or (len(text) > PROSE_CHARACTERS and not text.isascii())


def texts_in(value: Any, path: str) -> Iterator[tuple[str, str]]:
    """Each text inside the value, with its path. A list's items share the list's."""
    value = opened(value)
    if isinstance(value, str):
        yield path, value
    for key, item in value.items() if isinstance(value, dict) else ():
        yield from texts_in(item, f"{path}.{key}")
    for item in value if isinstance(value, list) else ():
        yield from texts_in(item, path)


def mark_volunteered(records: list[Record], are_from_users: bool) -> None:
    """Set `volunteered` on thumbs, and on the labels of a partly labelled log. Neither is a random sample."""
    open_rows = [r for r in records if r.get("response") is not None and not is_gradable(r) and not failures([r])]
    given = [record for record in open_rows if record.get("correct") is not None]
    is_partial = len(given) < _WHOLLY_LABELLED * len(open_rows)
    for record in records:
        is_marked = record.pop("volunteered", None) or are_from_users or (is_partial and not is_gradable(record))
        if is_marked and record.get("correct") is not None and not record.get("audit"):
            record["volunteered"] = True


def to_probabilities(records: list[dict[str, Any]], places: list[str]) -> None:
    """Put each `confidence` between 0 and 1. Numbers with no % sign must be all probabilities or all percentages."""
    stated = [(record["confidence"], place) for record, place in zip(records, places, strict=True)]
    bare = [(value[0], place) for value, place in stated if value and not value[1]]
    top, place = max(bare, default=(0, ""))
    if 1 < top <= 10 or (top > 1 and any(0 < number < 1 for number, _ in bare)):
        raise ConfTunerError(
            f"{place}: the confidence {top:g} leaves the column's scale unclear. "
            "Write every confidence from 0 to 1, or with a % sign."
        )
    for record in records:
        if record["confidence"]:
            number, percent = record["confidence"]
            record["confidence"] = round(number / 100, 12) if percent or top > 1 else number
