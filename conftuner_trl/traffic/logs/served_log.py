"""Read the log of `conftuner serve`, where a label is a later line that names its reply by id."""

import logging
from collections import defaultdict
from pathlib import Path
from typing import Any

from conftuner_trl.data.files import BadRow, Table
from conftuner_trl.data.json_files import parse_line
from conftuner_trl.traffic.logs.gaps import unlogged_since

logger = logging.getLogger(__name__)
_NAMING = ("id", "reply_id", "choice")
_LABEL = ("correct", "wrong_spans", "audit", "labelled_at")


def is_served_line(line: str) -> bool:
    """Whether a line is one that the server wrote, even if it was cut short."""
    return line.startswith('{"id": "') and ('", "served_at": "' in line or '", "labelled_at": "' in line)


def read_served_log(path: Path, lines: list[tuple[int, str]]) -> Table | None:
    """The replies in a file's numbered lines, each with its label. None if the server didn't write the file.

    A kill can cut the end off any line, and rotating the log can cut the start off the first. Those are passed over.
    """
    if not any(is_served_line(line) or "served_at" in parse_line(line) for _, line in lines[:3]):
        return None
    table = []
    for number, line in lines:
        row = parse_line(line)
        if isinstance(row, BadRow) and (number == lines[0][0] or '{"id": "'.startswith(line[:8])):
            logger.warning(f"{path}, line {number}, was cut short, and is passed over.")
        else:
            table.append((f"line {number}", row))
    replies = _replies_with_labels(table)
    if replies and (count := unlogged_since(path)):
        replies[-1][1]["unlogged"] = replies[-1][1].get("unlogged", 0) + count
    return replies


def _replies_with_labels(lines: Table) -> Table:
    """The log's replies. A reply's last label wins, but a user's feedback never replaces a reviewer's `audit`."""
    replies: Table = []
    by_name = defaultdict[tuple[str, str], list[dict[str, Any]]](list)
    unplaced = []
    for place, line in lines:
        names = [(str(line[key]), str(line.get("choice") or 0)) for key in ("reply_id", "id") if key in line]
        if "labelled_at" not in line or "served_at" in line:
            replies.append((place, line))
            for name in set(names):
                by_name[name].append(line)
        elif names and len(found := by_name[names[0]]) == 1:
            _label(found[0], line)
        else:
            unplaced.append(place)
    if unplaced:
        logger.warning(
            f"{len(unplaced)} labels name no reply of this log, or several, and are not used: {unplaced[0]}."
        )
    return replies


def _label(reply: dict[str, Any], line: dict[str, Any]) -> None:
    if reply.get("audit") and not line.get("audit"):
        return
    reply |= {"wrong_spans": None} if "wrong_spans" in reply else {}
    reply |= {key: line[key] for key in _LABEL if key in line} | {"volunteered": not line.get("audit")}
    if notes := {key: value for key, value in line.items() if key not in (*_NAMING, *_LABEL)}:
        reply["feedback_notes"] = notes
