"""`--log`: each rated reply as a row that can be labelled and trained on, and a line for each label."""

import json
import logging
import os
import threading
from contextlib import suppress
from datetime import UTC, datetime
from mmap import ACCESS_READ, mmap
from operator import itemgetter
from pathlib import Path
from typing import Any

from conftuner_trl.data.cells import check_spans, read_spans
from conftuner_trl.data.files import MAX_DEPTH
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.prompting.json_replies import turn_with_calls, with_calls
from conftuner_trl.records import Record
from conftuner_trl.storage import depth, resolved, well_formed

logger = logging.getLogger(__name__)
_RECORD_KEYS = (
    "messages",
    "tools",
    "response",
    "confidence",
    "calibrated",
    "abstained",
    "token_logprobs",
    "logprobs_of",
    "hit_token_limit",
    "sentences",
    "model",
    "choice",
)


class ReplyLog:
    """Appends to a JSON Lines file, which must be new or an earlier log. Only its owner may read a new one."""

    def __init__(self, path: Path) -> None:
        self.path = path = resolved(path)
        if path.suffix != ".jsonl":
            raise ConfTunerError(f"The log is JSON Lines, so its name must end in .jsonl, and {path} doesn't.")
        if path.exists() and path.stat().st_size and not _is_log(path):
            raise ConfTunerError(f"{path} exists, and is not a log of `conftuner serve`. Choose another file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._turn = threading.Lock()
        self._append(b"")

    def write(self, request_id: str, record: Record) -> None:
        """Add a row whose `correct` is left to be filled in. A failure doesn't fail the request."""
        row = {"id": request_id, "served_at": _now(), "correct": None}
        kept = {key: value for key in _RECORD_KEYS if (value := record.get(key)) not in (None, [])}
        if calls := record.get("tool_calls"):  # as a turn, so that training writes them as the chat template does
            kept["messages"] = [*record["messages"], turn_with_calls(str(kept.pop("response")), calls)]
        try:  # in ASCII, so that a kill can't leave half of a character
            self._append(json.dumps(well_formed(row | kept)).encode() + b"\n")
        except OSError as error:
            logger.warning(f"Could not write to {self.path}: {error.strerror}. A reply is missing from it.")

    def label(self, label: dict[str, Any]) -> bool:
        """Add a line that labels an earlier row, and wait until it is on the disk. False if there is no such row."""
        if not (row := self._find(label["id"], label.get("choice"))):
            return False
        reply = (
            row["response"]
            if "response" in row
            else with_calls(*itemgetter("content", "tool_calls")(row["messages"][-1]))
        )
        if spans := read_spans(label.get("wrong_spans")):
            check_spans(spans, reply, label["correct"])
        line = {"id": label["id"], "labelled_at": _now()} | label | ({"wrong_spans": spans} if spans else {})
        if depth(line) > MAX_DEPTH:
            raise ConfTunerError(f"The label is nested more than {MAX_DEPTH} deep.")
        self._append(json.dumps(line).encode() + b"\n", is_durable=True)
        return True

    def _find(self, request_id: str, choice: int | None) -> dict[str, Any] | None:
        """The last row with that id. Labels are mostly for recent ones, so the file is searched from its end."""
        opening = json.dumps({"id": request_id, "served_at": ""}).encode()[:-2]
        # An empty file can't be mapped, and one that was moved away is not there.
        with (
            suppress(FileNotFoundError, ValueError),
            self.path.open("rb") as file,
            mmap(file.fileno(), 0, access=ACCESS_READ) as text,
        ):
            start = len(text)
            while (start := text.rfind(opening, 0, start)) >= 0:
                text.seek(start)
                with suppress(ValueError):  # a kill may have cut the line
                    if (row := json.loads(text.readline())).get("choice") == choice:
                        return row
        return None

    def _append(self, line: bytes, is_durable: bool = False) -> None:
        """The file is opened each time, so that it can be moved away for labelling while the server runs."""
        with self._turn, open(self.path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.seek(max(0, file.tell() - 1))
            file.write(line if file.read(1) in (b"", b"\n") else b"\n" + line)
            file.flush()
            stored = os.dup(file.fileno()) if is_durable else None
        if stored is not None:  # outside the lock, so that no reply waits for the disk
            with open(stored, "ab") as file:
                os.fsync(file)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _is_log(path: Path) -> bool:
    with path.open("rb") as file:
        first = file.readline()
    with suppress(ValueError):
        return isinstance(row := json.loads(first), dict) and "served_at" in row
    return first.startswith(b'{"id": "') and b'"served_at": "' in first  # a kill cut it short
