"""Rows from what people hold in Python: mappings, API clients' objects, a DataFrame or a `Dataset`."""

from collections.abc import Mapping
from typing import Any

from conftuner_trl.data.columns import Columns
from conftuner_trl.data.files import MAX_DEPTH, Table, from_arrow
from conftuner_trl.data.reading import BadRowError, to_records
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.records import Record


def as_table(rows: Any) -> Table:
    """A table of a list of rows, a DataFrame or a `Dataset`. A row that is a list is taken for a conversation."""
    if hasattr(rows, "to_dict") and hasattr(rows, "notna"):  # a DataFrame, which has several kinds of missing value
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    elif hasattr(rows, "column_names"):
        rows = map(from_arrow, rows)
    elif isinstance(rows, str | Mapping):
        raise ConfTunerError("Give a list of rows, a DataFrame or a Dataset. For one conversation, use `rate`.")
    table = [(f"Row {number}", plain(row)) for number, row in enumerate(rows, 1)]
    if wrong := [place for place, row in table if not isinstance(row, dict | list)]:
        raise ConfTunerError(f"{wrong[0]} is neither a mapping of columns nor a list of messages.")
    return [(place, row if isinstance(row, dict) else {"messages": row}) for place, row in table]


def as_replies(rows: Any) -> list[Record]:
    """The rows as records, with their other columns kept. Each must have a reply. A finished record is not changed."""
    table: list[Any] = as_table(rows)
    found = [row for _, row in table]
    if unread := [i for i, row in enumerate(found) if not _is_record(row)]:
        try:
            records = to_records([table[i] for i in unread], "The dataset", ["question"], Columns(), is_log=True)
        except BadRowError as error:
            raise ConfTunerError(error.problem) from error
        for i, record in zip(unread, records, strict=True):
            if record.get("response") is None:
                raise ConfTunerError(
                    f"Each row needs a question, a response, and either correct or references. Got: {found[i]!r:.200}"
                )
            found[i] |= {"correct": None} | record
    return found


def _is_record(row: Mapping[str, Any]) -> bool:
    is_asked, is_gradable = row.get("question") or row.get("messages"), {"correct", "references", "expected"} & set(row)
    return "prompt_ids" in row or bool(is_asked and is_gradable and isinstance(row.get("response"), str))


def plain(value: Any, level: int = 0) -> Any:
    """The value in lists and dictionaries alone. Pydantic's models, as the API clients give, become their fields."""
    if level > MAX_DEPTH:
        raise ConfTunerError(f"A row is nested more than {MAX_DEPTH} deep. Flatten it.")
    if hasattr(value, "model_dump"):
        null_content = {"content": None} if getattr(value, "content", "") is None else {}
        value = value.model_dump(exclude_none=True) | null_content
    elif hasattr(value, "tolist"):  # NumPy's, which is how pandas holds the lists of a Parquet file
        return from_arrow({"cell": plain(value.tolist(), level)})["cell"]
    if isinstance(value, Mapping):
        return {key: plain(item, level + 1) for key, item in value.items()}
    return [plain(item, level + 1) for item in value] if isinstance(value, list | tuple) else value
