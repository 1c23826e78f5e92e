"""Write any log as plain rows."""

from typing import Any

from conftuner_trl.data.columns import Columns
from conftuner_trl.data.conversations import as_sent, whole_conversation
from conftuner_trl.data.reading import Reading, read_file
from conftuner_trl.data.writing import check_suffix, inputs_of, outputs_of, write_rows
from conftuner_trl.outputs import check_outputs
from conftuner_trl.records import Record

# These are in a plain row's `messages`.
_FOLDED = ("question", "messages", "context", "response", "tool_calls")


def prepare_file(file: str, output: str, columns: Columns) -> Reading:
    """Write the log `file` to `output` as rows of OpenAI messages and labels. Returns how it was read."""
    check_suffix(output)
    check_outputs("prepare", outputs_of(output, columns), inputs_of(file, columns))
    reading = read_file(file, ["question"], columns, is_log=True)
    write_rows("prepare", output, list(map(plain_row, reading.records.values())), reading)
    return reading


def plain_row(record: Record) -> dict[str, Any]:
    """`id`, `messages` and `correct`, then any `wrong_spans` and the other columns."""
    others = {key: value for key, value in record.items() if key not in _FOLDED}
    others = {key: value for key, value in others.items() if value or key not in ("tools", "references")}
    if others.get("wrong_spans") is None:
        others.pop("wrong_spans", None)
    return {"id": record["id"], "messages": list(map(as_sent, whole_conversation(record))), "correct": None} | others
