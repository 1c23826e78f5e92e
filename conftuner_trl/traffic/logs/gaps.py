"""Keep count of the replies that the server could not write to its log, as on a full disk."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any


def _marker(log: Path) -> Path:
    return log.with_name(f"{log.name}.unlogged")


def note_unlogged(log: Path, count: int) -> None:
    """Keep the count across a restart, as the length of a sparse file beside the log, which needs no free space."""
    with suppress(OSError):
        with _marker(log).open("ab") as file:
            file.truncate(count)
        if not count:
            _marker(log).unlink()


def unlogged_since(log: Path) -> int:
    """How many replies are missing after the log's last."""
    return _marker(log).stat().st_size if _marker(log).exists() else 0


def unlogged_among(records: Sequence[Mapping[str, Any]]) -> int:
    """How many replies the rows say are missing beside them."""
    return sum(int(count) for record in records if (count := str(record.get("unlogged"))).isdecimal())


def gap_among(records: Sequence[Mapping[str, Any]]) -> str:
    """A sentence on those replies, or "" if there are none."""
    count = unlogged_among(records)
    return f"The log has a gap: {count} replies could not be written to it, and nothing here covers them." * (count > 0)
