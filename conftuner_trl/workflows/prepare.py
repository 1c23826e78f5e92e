"""Write any log as plain rows."""

import logging
from pathlib import Path
from typing import Any

from conftuner_trl.data.columns import Columns
from conftuner_trl.data.conversations import as_sent, whole_conversation
from conftuner_trl.data.reading import Reading, read_file
from conftuner_trl.data.writing import check_suffix, write_table
from conftuner_trl.outputs import check_outputs, writing
from conftuner_trl.records import Record
from conftuner_trl.storage import write_records

logger = logging.getLogger(__name__)
# These are in a plain row's `messages`.
_FOLDED = ("question", "messages", "context", "response", "tool_calls")


def prepare_file(file: str, output: str, columns: Columns) -> Reading:
    """Returns how the file was read."""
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


def inputs_of(file: str, columns: Columns) -> list[str]:
    """The files that reading that one involves."""
    return [file, *filter(None, [columns.labels])]


def outputs_of(output: str, columns: Columns) -> list[Path]:
    """The output, and where any skipped rows go."""
    return [Path(output), *([Path(f"{output}.skipped.jsonl")] * columns.skip_bad_rows)]


def write_rows(command: str, output: str, rows: list[Any], reading: Reading) -> None:
    """Write a command's rows, and beside them any that were skipped."""
    paths = outputs_of(output, reading.columns)
    paths = paths if reading.skipped() or paths[-1].exists() else paths[:1]  # an earlier list must not go stale
    with writing(command, paths, inputs_of(reading.source, reading.columns)):
        write_table(output, rows)
        for path in paths[1:]:
            write_records(path, reading.skipped())
            logger.warning(f"{len(reading.skipped())} skipped rows are in {path}, each with its reason.")
