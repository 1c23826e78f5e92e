"""Refuse a log if a column that was not understood may hold the replies' source documents, or their labels."""

import re
from collections import defaultdict
from collections.abc import Collection

from conftuner_trl.data.answered import PROSE_WORDS, Rows, is_prose, texts_in
from conftuner_trl.data.cells import opened
from conftuner_trl.data.columns import Columns
from conftuner_trl.data.conversations import whole_conversation
from conftuner_trl.data.files import column_key
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.traffic.logs.chat_forms import is_chat
from conftuner_trl.traffic.logs.label_meaning import sounds_like_label

_ROWS_SEARCHED = 200
# Text under such a name is about the exchange, or is another answer. The answering model didn't see it.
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


def check_no_text_is_left(rows: Rows, taken: Collection[str], source: str, columns: Columns) -> None:
    """Refuse prose that is in no conversation, since the model may have answered from it.

    `rows` pairs each row with its record, and `taken` names the columns that were understood.
    """
    skipped = [column_key(name) for name in (*columns.ignored(), *(columns.context_column or "").split(",")) if name]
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
                fewest = PROSE_WORDS // 2 if is_source and not key.endswith("source") else PROSE_WORDS
                is_record = is_wrapper or _RECORDS.search(column_key(name))
                is_suspect = is_source or not (is_record or _COMMENTARY.search(key))
                is_skipped = any(f"{key}_".startswith(f"{other}_") for other in skipped)
                if key.endswith("previous_response_id") and text and not is_skipped:
                    raise ConfTunerError(
                        f"{source} has {path}, so the writer saw earlier turns that the row lacks. Export them too, or "
                        f"go on without them with --ignore_columns {path}."
                    )
                if is_prose(text, fewest) and is_suspect and not is_skipped and " ".join(words) not in seen:
                    raise ConfTunerError(
                        f"{source} has text in {path}, which is in no conversation. If the writer saw it, add "
                        f"--context_column {path} or --system_column {path}. If not, add --ignore_columns {path}."
                    )


def check_no_label_is_left(names: list[str], source: str) -> None:
    """Refuse a log that was read with no labels if one of these columns, which hold grades, is named like labels."""
    if name := next(filter(sounds_like_label, names), None):
        raise ConfTunerError(
            f"{source} has no column with a usual name for labels, and {name!r} may hold them. Add "
            f"--correct_column {name} if it does, or --correct_column none."
        )


def check_no_thumb_is_copied(rows: Rows, source: str) -> None:
    """Refuse a log that repeats a trace's one thumb on each of its calls. The user saw only one of those."""
    steps = defaultdict(set)
    for row, record in rows:
        if record.get("volunteered") and (trace := row.get("trace_id") or row.get("traceId")):
            steps[str(trace), record["correct"]].add(str(row.get("name")))
    if names := next((sorted(names) for names in steps.values() if len(names) > 1), None):
        raise ConfTunerError(
            f"{source} has one thumb on several calls of a trace: {', '.join(names):.100}. Keep the calls that users "
            f"saw, as in --only_rows name={names[0]}."
        )
