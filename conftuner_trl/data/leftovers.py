"""Refuse a log in which something that we don't know may be its source, its labels or its replies."""

import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from conftuner_trl.data.cells import read_grade
from conftuner_trl.data.chat_forms import is_chat
from conftuner_trl.data.column_finding import ignored
from conftuner_trl.data.columns import Columns
from conftuner_trl.data.conversations import whole_conversation
from conftuner_trl.data.files import column_key, is_blank
from conftuner_trl.data.label_meaning import sounds_like_label
from conftuner_trl.data.paths import opened, texts_in
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.records import Record

Rows = list[tuple[dict[str, Any], Record]]
_PROSE_WORDS, _PROSE_CHARACTERS, _ROWS_SEARCHED = 6, 40, 200
# Text under such a name is about the exchange, or is another answer. The writer didn't see it.
_COMMENTARY = re.compile(
    r"comment|note|remark|reason|explanation|rational|critique|feedback|error|failure|title|categor|topic|tag|user_?agent|"
    r"url|answer|solution|expected|reference|span|sentences|fields|^input_(?:response|correct)|^earlier_|^name$|^why$"
)
# Inside a tool's own records, only text under such a name is suspect.
_RECORDS = re.compile(r"meta|extra|serializ|param|event|attributes|snapshot|raw|(?:^|_)logs?(?:_|$)|header|^data$|^llm")
_OF_A_SOURCE = re.compile(
    r"context|doc(?!string)|source(?!_?(?:code|url))|chunk|passage|retriev|knowledge|evidence|attachment|"
    r"^reference_text|^(?:chat_|conversation_)?history"
)
_OF_A_CITATION = re.compile(r"(?<!context_)citation|annotation|_parts_source")
# Only a log has such columns. It may also have the second kind, and so may a quiz.
_OF_A_LOG = re.compile(
    r"^(?:served_at|(?:trace|span|request|observation)_?id|latency.*|usage|.*_tokens|finish_reason)$"
)
_OF_A_LOG_OR_QUIZ = re.compile(r"^(?:model|timestamp|created.*|start_time|session_id|user_id|feedback|correct)$")


def check_no_text_is_left(rows: Rows, taken: Collection[str], source: str, columns: Columns) -> None:
    """Prose that is in no conversation may be what the writer answered from. `rows` are cells and their record."""
    skipped = [column_key(name) for name in (*ignored(columns), *(columns.context_column or "").split(",")) if name]
    for row, record in rows[:: 1 + len(rows) // _ROWS_SEARCHED]:
        if record.get("response") is None or not record.get("question"):
            continue
        turns = whole_conversation(record)
        inside = texts_in([*turns, record.get("tools"), record.get("columns"), record.get("row_opening")], "")
        seen = " ".join(" ".join([*(turn["content"] for turn in turns), *(text for _, text in inside)]).split())
        for name, cell in row.items():
            if name in taken and not is_chat(opened(cell)):
                continue
            is_wrapper = any(f"{path}.".startswith((f"{name}.", f"{name}[")) for path in taken)
            for path, text in texts_in(cell, str(name)):
                key, words = column_key(path), text.split()
                is_source = _OF_A_SOURCE.search(key) and not _OF_A_CITATION.search(key)
                fewest = _PROSE_WORDS // 2 if is_source and not key.endswith("source") else _PROSE_WORDS
                is_prose = len(words) >= fewest or (len(text) > _PROSE_CHARACTERS and not text.isascii())
                is_record = is_wrapper or _RECORDS.search(column_key(name))
                is_suspect = is_source or not (is_record or _COMMENTARY.search(key))
                is_skipped = any(f"{key}_".startswith(f"{other}_") for other in skipped)
                if key.endswith("previous_response_id") and text and not is_skipped:
                    raise ConfTunerError(
                        f"{source} has {path}, so the writer saw earlier turns that the row lacks. Export them too, or "
                        f"go on without them with --ignore_columns {path}."
                    )
                if is_prose and is_suspect and not is_skipped and " ".join(words) not in seen:
                    raise ConfTunerError(
                        f"{source} has text in {path}, which is in no conversation. If the writer saw it, add "
                        f"--context_column {path} or --system_column {path}. If not, add --ignore_columns {path}."
                    )


def check_no_label_is_left(rows: Rows, taken: Collection[str], source: str, columns: Columns) -> None:
    """For a log in which no column was taken for the labels."""
    for name in dict.fromkeys(name for row, _ in rows for name in row if name not in (*taken, *ignored(columns))):
        cells = [row[name] for row, _ in rows if not is_blank(row.get(name))] if sounds_like_label(name) else []
        if _are_grades(cells):
            raise ConfTunerError(
                f"{source} has no column with a usual name for labels, and {name!r} may hold them. Add "
                f"--correct_column {name} if it does, or --correct_column none."
            )


def check_no_thumb_is_copied(rows: Rows, source: str) -> None:
    """An export may put a trace's one thumb on each of its calls, though the user saw only one of them."""
    steps = defaultdict(set)
    for row, record in rows:
        if record.get("volunteered") and (trace := row.get("trace_id") or row.get("traceId")):
            steps[str(trace), record["correct"]].add(str(row.get("name")))
    if names := next((sorted(names) for names in steps.values() if len(names) > 1), None):
        raise ConfTunerError(
            f"{source} has one thumb on several calls of a trace: {', '.join(names):.100}. Keep the calls that users "
            f"saw, as in --only_rows name={names[0]}."
        )


def _are_grades(cells: list[Any]) -> bool:
    with suppress(ConfTunerError):
        return bool({read_grade(cell) for cell in cells} - {None})
    return False


def sign_of_a_log(names: Collection[str], answers_are_named_so: bool) -> str | None:
    """A column which shows that a file is a log. That takes a sure sign where its answers' column is named as one."""
    patterns = [_OF_A_LOG] if answers_are_named_so else [_OF_A_LOG, _OF_A_LOG_OR_QUIZ]
    return next((name for name in names if any(pattern.match(column_key(name)) for pattern in patterns)), None)
