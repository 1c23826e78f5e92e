"""Find what each column of a table means."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from string import ascii_lowercase
from typing import Any

from conftuner_trl.data.cells import read_grade, read_object
from conftuner_trl.data.choices import read_choices
from conftuner_trl.data.conversations import read_messages, read_tools
from conftuner_trl.data.files import FileFormat, Table, column_key, is_blank
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.options import option
from conftuner_trl.prompting.replies import parse_reply

# For each key of a record, the column names that usually hold it, best first.
USUAL_NAMES = {
    "id": "id question_id qid",
    "row_group": "row_group conversation_id session_id thread_id chat_id",
    "question": "question questions prompt query problem input q instruction text sentence",
    "messages": "messages conversation",
    "tools": "tools",
    "choices": "choices options",
    "references": "references reference reference_answer correct_answers correct_answer accepted_answers "
    "expected_answer expected expected_output gold_answer gold ground_truth answers answer answerkey answer_key key "
    "target solution a output label",
    "context": "context contexts passage passages",
    "response": "response model_response model_answer model_output prediction completion",
    "correct": "correct is_correct correctness grade label feedback thumbs vote",
    "wrong_spans": "wrong_spans",
    "confidence": "confidence conf probability",
}
# These names often mean other things, so such a column is taken only if its cells can be read that way.
_IF_READABLE: dict[str, Callable[[Any], Any]] = {
    "tools": read_tools,
    "choices": read_choices,
    "options": read_choices,
} | dict.fromkeys(("feedback", "thumbs", "vote"), read_grade)
_OPTION = {key: f"{key}_column" for key in USUAL_NAMES} | {"references": "answer_column", "row_group": "group_column"}
# For each key of a record, the spellings of its column. Options in columns of their own are `A`, `B` and so on.
Found = dict[str, list[str]]


@dataclass
class Columns:
    """How to read a file: the names of columns that aren't among the usual ones, and what it can't show itself."""

    question_column: str | None = option(None, "The column of questions.")
    answer_column: str | None = option(None, "The column of accepted answers.")
    answer_separator: str | None = option(None, "What separates answers within one cell.")
    context_column: str | None = option(None, "Text shown before the question.")
    response_column: str | None = option(None, "The replies, in a log already answered.")
    correct_column: str | None = option(None, "The grades, in a log already graded.")
    confidence_column: str | None = option(None, "The confidences, in a log that has them.")
    choices_column: str | None = option(None, "The lists of options, for multiple choice.")
    answer_format: str | None = option(None, "How an answer names its option: label, text, index0 or index1.")
    user_template: str | None = option(None, "With own_prompt: the user's message, with {column} for each column.")
    encoding: str | None = option(None, "A text file's encoding, such as cp1252 or utf-16. By default, UTF-8.")
    sheet: str | None = option(None, "The sheet to read in a workbook.")
    group_column: str | None = option(None, "Equal for rows that belong together, such as a chat's id.")
    wrong_spans_column: str | None = option(None, "The [start, end] offsets of what is wrong in each reply.")

    def named(self) -> dict[str, str]:
        """The columns that the user has named, by the record's key."""
        return {key: name for key, setting in _OPTION.items() if (name := getattr(self, setting, None))}

    def headings(self) -> set[str]:
        """Every name by which a header row can be recognised."""
        return {*" ".join(USUAL_NAMES.values()).split(), *map(column_key, self.named().values())}

    def file_format(self) -> FileFormat:
        """What the file's reader needs to know."""
        return FileFormat(self.headings(), self.encoding, self.sheet)


def find_columns(table: Table, source: str, required: Collection[str], columns: Columns) -> Found:
    """The columns that have a meaning here. `source` names the table in errors."""
    names = list(dict.fromkeys(name for _, row in table for name in row))
    free: Found = {}
    for name in names:
        free.setdefault(column_key(name), []).append(name)
    listing = f"Its columns are: {', '.join(map(str, names))[:300]}."
    found = {}
    for key, name in columns.named().items():
        if column_key(name) not in free:
            raise ConfTunerError(f"{source} has no column {name!r}, which {_OPTION[key]} names. {listing}")
        found[key] = [name] if name in names else free[column_key(name)]
    for name in columns.named().values():
        free.pop(column_key(name), None)

    found |= _option_columns(free)
    _take_usual(found, free, table, required)
    if "references" in found and _holds_objects(table, found["references"]):
        found["expected"] = found.pop("references")
    if column_key(found.get("question", [""])[0]) == "input" and "instruction" in free:
        found["instruction"] = free.pop("instruction")

    for spellings in found.values():
        if len(spellings) > 1 and any(all(name in row for name in spellings) for _, row in table):
            raise ConfTunerError(f"{source} has columns {spellings}, which mean the same. Rename one.")
    stand_ins = {"question": {"messages"}, "response": {"messages"}, "references": {"messages", "expected"}}
    for key in required:
        if key == "question" and columns.user_template:
            continue
        if not {key, *stand_ins.get(key, ())}.intersection(found):
            raise ConfTunerError(f"{source} has no {key} column. {listing} Name it with --{_OPTION[key]}.")
    return found


def _option_columns(free: Found) -> Found:
    for prefix in ("", "option_", "choice_"):
        if {f"{prefix}a", f"{prefix}b"} <= set(free):
            count = next((i for i, letter in enumerate(ascii_lowercase) if prefix + letter not in free), 0)
            return {letter.upper(): free.pop(prefix + letter) for letter in ascii_lowercase[:count]}
    return {}


def _take_usual(found: Found, free: Found, table: Table, required: Collection[str]) -> None:
    """Move the columns that have a usual name from `free` to `found`."""
    # In a log with no column of replies, "output" or "answer" is what the model said.
    has_replies = "response" in found or set(USUAL_NAMES["response"].split()).intersection(free)
    is_log = "response" in required or "correct" in found or {"correct", "is_correct"}.intersection(free)
    if _is_taken_from_replies(table, free):
        del free["answer"]
    if (
        is_log
        and not has_replies
        and not _ends_with_replies(table, free)
        and (said := [name for name in ("output", "answer") if name in free])
    ):
        found["response"] = free.pop(said[0])
    for key, usual in USUAL_NAMES.items():
        # "label" is a grade where grades are what is wanted, and a class elsewhere.
        unlikely = {"references": ["label"]} if "correct" in required else {"correct": ["label", "grade"]}
        for name in usual.split():
            if key not in found and name in free and name not in unlikely.get(key, ()) and _fits(name, free, table):
                found[key] = free.pop(name)


def _fits(name: str, free: Found, table: Table) -> bool:
    """Whether the column holds what its name says. Among grades, a stray value then gets an error with its row."""
    if name not in _IF_READABLE:
        return True
    cells, readable = _cells(table, free[name]), 0
    for cell in cells:
        with suppress(ConfTunerError):
            readable += _IF_READABLE[name](cell) is not None
    return readable > 0 and (readable == len(cells) or _IF_READABLE[name] is read_grade)


def _ends_with_replies(table: Table, free: Found) -> bool:
    conversations = (cell for name in USUAL_NAMES["messages"].split() for cell in _cells(table, free.get(name, [])))
    with suppress(ConfTunerError):  # reading the rows says what is wrong with them
        return any(turns[-1]["role"] == "assistant" for turns in map(read_messages, conversations))
    return False


def _is_taken_from_replies(table: Table, free: Found) -> bool:
    """Whether `answer` is the one that we write into graded records, and so not what is accepted."""
    return {"answer", "response", "correct"} <= set(free) and all(
        str(row.get("answer") or "") == parse_reply(str(row.get("response") or "")).answer for _, row in table
    )


def _holds_objects(table: Table, spellings: list[str]) -> bool:
    """Whether a column of answers holds the JSON objects that replies should be."""
    is_expected = column_key(spellings[0]).startswith("expected")
    # TriviaQA and SQuAD keep their accepted answers in an object too.
    answer_keys = {"aliases", "answer_start"} if is_expected else {"aliases", "text", "value"}
    objects = [found for cell in _cells(table, spellings) if (found := read_object(cell)) is not None]
    return any(not answer_keys.intersection(found) for found in objects)


def _cells(table: Table, spellings: list[str]) -> list[Any]:
    return [row[name] for _, row in table for name in spellings if not is_blank(row.get(name))]
