"""Rows from what people hold in Python: mappings, API clients' objects, a DataFrame or a `Dataset`."""

from collections.abc import Mapping
from typing import Any

from conftuner_trl.data.files import MAX_DEPTH, Table, from_arrow
from conftuner_trl.errors import ConfTunerError


def as_table(rows: Any) -> Table:
    """A row that is a list is a conversation."""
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


def plain(value: Any, level: int = 0) -> Any:
    """The value in lists and dictionaries alone. Pydantic's models, as the API clients give, become their fields."""
    if level > MAX_DEPTH:
        raise ConfTunerError(f"A row is nested more than {MAX_DEPTH} deep. Flatten it.")
    if hasattr(value, "model_dump"):
        value = value.model_dump(exclude_none=True) | (
            {"content": None} if getattr(value, "content", "") is None else {}
        )
    elif hasattr(value, "tolist"):  # NumPy's, which is how pandas holds the lists of a Parquet file
        return from_arrow({"cell": plain(value.tolist(), level)})["cell"]
    if isinstance(value, Mapping):
        return {key: plain(item, level + 1) for key, item in value.items()}
    return [plain(item, level + 1) for item in value] if isinstance(value, list | tuple) else value
