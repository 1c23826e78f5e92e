"""Find what each column of a table means, from the user's flags or else from its name."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from string import ascii_lowercase
from typing import Any

from conftuner_trl.data import on_demand
from conftuner_trl.data.cells import OptionsError, ScaleError, opened, read_grade, read_objects
from conftuner_trl.data.columns import FLAG_OF, OUTPUT_KEYS, USUAL_NAMES, Columns, Found, has_our_replies, is_our_log
from conftuner_trl.data.conversations import read_messages
from conftuner_trl.data.files import Table, column_key, filled_cells
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.prompting.replies import parse_reply
from conftuner_trl.wings import MissingWingError, log_reader

_is_chat = on_demand("messages:is_chat")
_OPTIONS = USUAL_NAMES["choices"].split()
# These names often mean other things, so such a column is taken only if its cells can be read that way.
_IF_READABLE: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(USUAL_NAMES["tools"].split(), on_demand("messages:read_tools")),
    **dict.fromkeys(_OPTIONS, on_demand("choices:read_choices")),
    **dict.fromkeys(("contents", "chat_history", "history"), read_messages),
    **dict.fromkeys(("feedback", "user_feedback", "thumbs", "vote", "rating", "user_rating", "audit"), read_grade),
}
# Envelopes: columns in which a tracing tool such as LangSmith stores an object, whose keys are then read as columns.
_ENVELOPES = ("inputs", "input", "request", "body", "outputs", "attributes")
# The only columns that are read from the output of `conftuner serve` or `sample`, unless a flag names another.
_OWN_COLUMNS = {*USUAL_NAMES, "expected"} - {"system", "history", "context", "choices"}


def with_nested_columns(table: Table, columns: Columns) -> Table:
    """The table with a column for each path that a flag names, and for each key of a tracing tool's envelope."""
    if any(re.search(r"llm|message\.", str(name)) for name in {name for _, row in table for name in row}):
        table = [(place, log_reader("message_parts:unflattened")(row)) for place, row in table]
    names, named = {name for _, row in table for name in row}, set(columns.named().values())
    spelled = set(map(column_key, names))
    groups = [f"metadata.{kind}_id" for kind in ("conversation", "session", "thread") if "metadata" in spelled]
    paths = [path for path in (*named, *groups) if column_key(path) not in spelled]
    envelopes = [name for name in names if column_key(name) in _ENVELOPES and name not in named]
    return on_demand("paths:widened")(table, paths, envelopes) if paths or envelopes else table


def find_columns(table: Table, source: str, required: Collection[str], columns: Columns, is_log: bool = False) -> Found:
    """For each key of a record, the table's columns that hold it. `source` names the table in errors.

    The keys in `required` must be found. With `is_log`, an `output` column is a reply even if there are no labels.
    """
    names = list(dict.fromkeys(name for _, row in table for name in row))
    free: Found = {}
    for name in names:
        free.setdefault(column_key(name), []).append(name)
    for name in names:  # a key of an envelope goes by its own name, unless a column has that
        outer, _, inner = str(name).partition(".")
        if column_key(outer) in _ENVELOPES and inner and name not in columns.named().values():
            is_reply = column_key(outer) == "outputs" and inner in OUTPUT_KEYS
            if (known := "outputs" if is_reply else column_key(inner)) not in free:
                free[known] = free.pop(column_key(name), [name])
    listing = f"Its columns are: {', '.join(map(str, names))[:300]}."
    found = {}
    for key, name in columns.named().items():
        if column_key(name) not in free:
            raise ConfTunerError(
                f"{source} has no column {name!r}, which {FLAG_OF[key.partition(':')[0]]} names. {listing}"
            )
        found[key] = [name] if name in names else free[column_key(name)]
    for name in columns.named().values():
        free.pop(column_key(name), None)

    if is_our_log(table):
        free = {name: spellings for name, spellings in free.items() if name in _OWN_COLUMNS}
    # If a flag names a path such as `output.text`, then `output` itself is not taken for the accepted answers.
    wrappers = {column_key(re.split(r"[.\[]", name)[0]) for name in columns.named().values() if name not in free}
    barred = {*(wrappers & set(USUAL_NAMES["references"].split())), *map(column_key, columns.ignored())}
    barred |= set(USUAL_NAMES["correct"].split()) if columns.correct_column == "none" else set()
    free = {name: spellings for name, spellings in free.items() if name not in barred}

    found |= _option_columns(free)
    _take_usual(found, free, table, required, is_log, columns.correct_from)
    if "context" in found and not columns.context_column:
        found |= {f"context:{name}": free.pop(name) for name in USUAL_NAMES["context"].split() if name in free}
    if columns.user_template and "messages" not in found:  # the template and system_prompt make the conversation
        found.pop("system", None)
    if "response" in found and "response" not in columns.named() and not has_our_replies(table):
        on_demand("answered:check_replies_are_plain")(table, source, found["response"])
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
            raise ConfTunerError(f"{source} has no {key} column. {listing} Name it with --{FLAG_OF[key]}.")
    return found


def _option_columns(free: Found) -> Found:
    for prefix in ("", "option_", "choice_"):
        if {f"{prefix}a", f"{prefix}b"} <= set(free):
            count = next((i for i, letter in enumerate(ascii_lowercase) if prefix + letter not in free), None)
            return {letter.upper(): free.pop(prefix + letter) for letter in ascii_lowercase[:count]}
    return {}


def _take_usual(
    found: Found, free: Found, table: Table, required: Collection[str], is_log: bool, correct_from: float | None
) -> None:
    """Move each column that has one of the `USUAL_NAMES` from `free`, those not yet assigned, to `found`."""

    def offered(key: str) -> set[str]:
        return set(USUAL_NAMES[key].split()).intersection(free) | set(found).intersection([key])

    if _is_taken_from_replies(table, free):
        del free["answer"]
    ends_with_replies = _ends_with_replies(table, found, free)
    has_replies = ends_with_replies or {"completion", "response", "output"}.intersection(free)
    may_be_verdict = has_replies and "correct" not in found and offered("correct") == {"label"}
    if may_be_verdict and on_demand("answered:is_verdict")(table, free, ends_with_replies):
        found["correct"] = free.pop("label")
    scales: list[str] = [name for name in ("label", "grade", "stars", "score") if name in free]
    if correct_from is not None and scales and offered("correct") <= {"label", "grade"}:  # its scale is in one of these
        found["correct"] = free.pop(scales[0])
    # In a log with no column of replies, "output" or "answer" is what the model said.
    doubtful = {"label", "grade", *(["rating", "user_rating"] if "answer" in free and not is_log else [])}
    graded = offered("correct") - doubtful
    is_graded = "response" in required or any(_fits(name, free, table, correct_from) for name in graded)
    if not offered("response") and not ends_with_replies:
        outputs = map(opened, filled_cells(table, free.get("output", [])))
        is_output = is_graded or (is_log and "instruction" not in free) or any(map(_is_chat, outputs))
        is_answer = is_graded or (is_log and {"ground_truth", "contexts"} <= set(free))
        if said := [name for name, fits in (("output", is_output), ("answer", is_answer)) if fits and name in free]:
            found["response"] = free.pop(said[0])
    for key, usual in USUAL_NAMES.items():
        # "label" is a grade where grades are what is wanted, and a class elsewhere. A quiz may rate its difficulty.
        unlikely = {"references": ["label"]} if "correct" in required else {"correct": ["label", "grade"]}
        if "references" in found and "correct" not in required:
            unlikely["correct"] += ["rating", "user_rating"]
        # A column that is empty throughout gives way to one that isn't.
        for name in sorted(
            usual.split(), key=lambda name: not filled_cells(table, free[name]) if name in free else False
        ):
            is_open = key not in found and name in free and name not in unlikely.get(key, ())
            if is_open and _fits(name, free, table, correct_from):
                found[key] = free.pop(name)


def _fits(name: str, free: Found, table: Table, correct_from: float | None) -> bool:
    """Whether the cells can be read as the column's name suggests. Grades and options may have some bad cells."""
    if name not in _IF_READABLE:
        return True
    cells, readable, is_grade = filled_cells(table, free[name]), 0, _IF_READABLE[name] is read_grade
    for cell in cells:
        try:
            readable += (read_grade(cell, correct_from) if is_grade else _IF_READABLE[name](cell)) is not None
        except ConfTunerError as error:
            readable += isinstance(error, ScaleError | OptionsError | MissingWingError)
    has_options = name in _OPTIONS and 2 * readable >= len(cells)
    return readable > 0 and (readable == len(cells) or is_grade or has_options)


def _ends_with_replies(table: Table, found: Found, free: Found) -> bool:
    spellings = found.get("messages") or [n for name in USUAL_NAMES["messages"].split() for n in free.get(name, [])]
    for cell in filled_cells(table, spellings):
        with suppress(ConfTunerError):  # reading the rows says what is wrong with them
            if (turns := read_messages(cell)) and turns[-1]["role"] == "assistant":
                return True
    return False


def _is_taken_from_replies(table: Table, free: Found) -> bool:
    """Whether `answer` was parsed from each reply, as in a run's graded records, and so is no accepted answer."""
    return {"answer", "response", "correct"} <= set(free) and all(
        str(row.get("answer") or "") == parse_reply(str(row.get("response") or "")).answer for _, row in table
    )


def _holds_objects(table: Table, spellings: list[str]) -> bool:
    """Whether a column of answers holds the JSON objects that replies should be."""
    is_expected = column_key(spellings[0]).startswith("expected")
    # TriviaQA and SQuAD keep their accepted answers in an object too.
    answer_keys = {"aliases", "answer_start"} if is_expected else {"aliases", "text", "value"}
    objects = [found for cell in filled_cells(table, spellings) if (found := read_objects(cell)) is not None]
    return any(not answer_keys.intersection(found[0] if isinstance(found, list) else found) for found in objects)
