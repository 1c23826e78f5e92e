"""Which rows a model has been fitted on, so that they are not used to test it."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from conftuner_trl.prompting.prompts import OwnPrompt
from conftuner_trl.records import Record, labelled
from conftuner_trl.storage import fingerprint, read_json, read_own_records, write_json

# It stays on this machine, since it tells whether a given row was used.
_FITTED = "_records/fitted.json"


def row_name(record: Record) -> str:
    """A digest that identifies a row in a log, an audit sheet and a run's records alike, whatever its number."""
    given = "" if str(record.get("id", 0)).isdigit() else str(record["id"])
    asked = " ".join(" ".join(turn["content"] for turn in OwnPrompt().messages(record)).split())
    return fingerprint([record.get("reply_id") or given, str(record.get("choice") or 0), asked])


def fitted_rows(folder: Path) -> list[tuple[str, bool]]:
    """The name of each row whose label the adapter or its calibration has seen, and whether that was volunteered."""
    if (folder / _FITTED).exists():
        return [(name, is_volunteered) for name, is_volunteered in read_json(folder / _FITTED)["rows"]]
    path = folder / "_records/train.jsonl"
    return _named(labelled(read_own_records(path))) if path.exists() else []


def write_fitted_rows(target: Path, source: Path, more: Sequence[Record] = ()) -> None:
    """Note the rows that the model in `target` has seen: those of the one in `source`, and `more`."""
    write_json(target / _FITTED, {"format_version": 1, "rows": fitted_rows(source) + _named(more)})


def _named(records: Sequence[Record]) -> list[tuple[str, bool]]:
    return [(row_name(record), bool(record.get("volunteered"))) for record in records]


def without_rows(records: Sequence[Record], names: Sequence[str]) -> list[Record]:
    """The records less those with the `names`. Where rows look alike, only as many as are named."""
    left, kept = Counter(names), []
    for record in records:
        if names and (record.get("question") or record.get("messages")) and left[name := row_name(record)]:
            left[name] -= 1
        else:
            kept.append(record)
    return kept
