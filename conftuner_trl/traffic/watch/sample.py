"""Pick the replies of a log to label next."""

import logging
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from conftuner_trl.data.columns import Columns
from conftuner_trl.data.files import read_table
from conftuner_trl.data.reading import read_records, read_rows
from conftuner_trl.data.writing import check_can_be_read_back, check_suffix, inputs_of, outputs_of, write_rows
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.outputs import check_outputs
from conftuner_trl.records import Record, without
from conftuner_trl.storage import fingerprint
from conftuner_trl.traffic.logs.gaps import gap_among, unlogged_among
from conftuner_trl.traffic.logs.prepare import plain_row

logger = logging.getLogger(__name__)


def sample_file(
    file: str,
    output: str,
    size: int,
    columns: Columns,
    last: int | None = None,
    seed: int = 0,
    exclude: Sequence[str] = (),
) -> int:
    """Write a uniform random sample, marked as an audit and with `correct` left to fill in. Returns its size.

    Rows that have a thumb are drawn like any other: leaving them out would bias the sample as much as taking only them.
    Those in the earlier samples `exclude` are not. The order is random, so a labeller may stop at any row.
    """
    check_count("size", size)
    check_count("last", last)
    check_suffix(output)
    check_outputs("sample", outputs_of(output, columns), inputs_of(file, columns))
    table = read_table(Path(file), columns.file_format())
    reading = read_rows(table, file, ["question", "response"], columns, is_log=True, needs_labels=False)
    replies = [record for record in reading.records.values() if record.get("response") is not None]
    earlier = {_identity(record) for sheet in exclude for record in read_records(sheet, ["question", "response"])}
    latest = replies[-(last or 0) :]
    replies = [record for record in latest if _identity(record) not in earlier]
    if exclude:
        logger.info(f"{len(latest) - len(replies)} replies are in the earlier samples, and are not drawn again.")
    picked = random.Random(seed).sample(replies, min(size, len(replies)))
    name = fingerprint([seed, list(map(_identity, replies))])[:8]
    rows = [_to_label(record, f"s{name}-{number}") for number, record in enumerate(picked, 1)]
    if rows and (gap := gap_among(latest)):
        logger.warning(f"Warning: {gap}")
        rows[0]["unlogged"] = unlogged_among(latest)
    check_can_be_read_back(output, rows)
    write_rows("sample", output, rows, reading)
    return len(picked)


def _identity(record: Record) -> tuple[str, ...]:
    """What is left of a reply in a sheet that has been cut down to the columns which a labeller reads."""
    texts = (" ".join(str(record.get(key) or "").split()) for key in ("question", "response"))
    return *texts, str(record["id"])


def check_count(flag: str, value: int | None) -> None:
    """Refuse a count that is given and below 1."""
    if value is not None and value < 1:
        raise ConfTunerError(f"--{flag} is {value}. It must be 1 or more.")


def _to_label(record: Record, draw: str) -> dict[str, Any]:
    """A record as a row to label: question and reply first, and ratings, which could sway a labeller, later."""
    row = plain_row(without(record, "volunteered", "unlogged"))
    first = {"id": row["id"], "question": record["question"], "response": record["response"], "correct": None}
    first |= {"wrong_spans": None, "audit": True, "draw": draw}
    if record.get("tool_calls"):  # the last turn then stands for the reply, calls and all
        first["response"] = None
    earlier = {f"earlier_{key}": row[key] for key in ("correct", "wrong_spans") if row.get(key) is not None}
    return first | {key: value for key, value in row.items() if key not in first} | earlier
