"""`--log`: each reply as a row that can be labelled and trained on, and a line for each label."""

import json
import logging
import os
import re
import stat
import threading
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from mmap import ACCESS_READ, mmap
from operator import itemgetter
from pathlib import Path
from typing import Any

from conftuner_trl.data.files import MAX_DEPTH
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.prompting.json_replies import turn_with_calls, with_calls
from conftuner_trl.records import Record
from conftuner_trl.storage import depth, resolved, well_formed
from conftuner_trl.traffic.logs.gaps import note_unlogged, unlogged_since
from conftuner_trl.traffic.logs.served_log import is_served_line
from conftuner_trl.traffic.logs.spans import check_spans, read_spans

logger = logging.getLogger(__name__)
_OWN_ID = re.compile(r"reply-[0-9a-f]{32}")
AMBIGUOUS = "Several replies have that id. Give the reply's own reply_id, which is also its X-Reply-Id header."
_RECORD_KEYS = (
    *("reply_id", "messages", "tools", "response", "confidence", "calibrated", "abstained", "out_of_range", "rated_by"),
    *("rating_failure", "reply_failure", "unratable", "token_logprobs", "logprobs_of", "hit_token_limit", "sentences"),
    *("model", "choice"),
)


class AmbiguousIdError(ConfTunerError):
    """A label's id is that of several replies."""


class ReplyLog:
    """Appends to a JSON Lines file, which must be new or an earlier log. Only its owner may read it.

    `unlogged` counts the replies that could not be written since the last that was. The next row records it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path = resolved(path)
        if path.suffix != ".jsonl":
            raise ConfTunerError(f"The log is JSON Lines, so its name must end in .jsonl, and {path} doesn't.")
        if path.exists() and path.stat().st_size and not _is_log(path):
            raise ConfTunerError(f"{path} exists, and is not a log of `conftuner serve`. Choose another file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._turn = threading.Lock()
        self._append(b"")
        self.unlogged = unlogged_since(path)

    def write(self, request_id: str, record: Record) -> bool:
        """Add a row whose `correct` is left to be filled in. A failure gives False, and doesn't fail the request."""
        row = {"id": request_id, "served_at": _now(), "correct": None}
        kept = {key: value for key in _RECORD_KEYS if (value := record.get(key)) not in (None, [])}
        if calls := record.get("tool_calls"):  # as a turn, so that training writes them as the chat template does
            kept["messages"] = [*record["messages"], turn_with_calls(str(kept.pop("response")), calls)]
        gap = {"unlogged": self.unlogged} if self.unlogged else {}
        try:  # in ASCII, so that a kill can't leave half of a character
            self._append(json.dumps(well_formed(row | kept | gap)).encode() + b"\n")
            self.unlogged = 0
        except OSError as error:
            logger.warning(f"Could not write to {self.path}: {error.strerror}. A reply is missing from it.")
            self.unlogged += 1
        if gap or self.unlogged:
            note_unlogged(self.path, self.unlogged)
        return not self.unlogged

    def label(self, label: dict[str, Any]) -> bool:
        """Add a line that labels an earlier row, and wait until it is on the disk. False if there is no such row."""
        if not (rows := list(islice(self._find(label["id"], label.get("choice")), 2))):
            return False
        if len(rows) > 1:
            raise AmbiguousIdError(AMBIGUOUS)
        (row,) = rows
        calls = None if "response" in row else itemgetter("content", "tool_calls")(row["messages"][-1])
        reply = with_calls(*calls) if calls else row["response"]
        check_spans(spans := read_spans(label.get("wrong_spans"), reply), label["correct"])
        ours = {"id": row["id"], "labelled_at": _now()} | {key: row[key] for key in ("reply_id",) if key in row}
        given = {key: value for key, value in label.items() if key not in (*ours, "reply_id", "served_at")}
        line = ours | given | ({"wrong_spans": spans} if spans else {})
        if depth(line) > MAX_DEPTH:
            raise ConfTunerError(f"The label is nested more than {MAX_DEPTH} deep.")
        self._append(json.dumps(line).encode() + b"\n", is_durable=True)
        return True

    def _find(self, given: str, choice: int | None) -> Iterator[dict[str, Any]]:
        """The rows that have that id or reply_id. Labels are mostly for recent ones, so it starts at the end."""
        is_ours = _OWN_ID.fullmatch(given)
        ours, theirs = json.dumps({"correct": None, "reply_id": given}), json.dumps({"id": given, "served_at": ""})
        mark = ours[1:-1] if is_ours else theirs[:-2]
        # An empty file can't be mapped, and one that was moved away is not there.
        with (
            suppress(FileNotFoundError, ValueError),
            self.path.open("rb") as file,
            mmap(file.fileno(), 0, access=ACCESS_READ) as text,
        ):
            start = len(text)
            while (start := text.rfind(mark.encode(), 0, start)) >= 0:
                text.seek(text.rfind(b"\n", 0, start) + 1)
                with suppress(ValueError):  # a kill may have cut the line
                    if (row := json.loads(text.readline())).get("choice") == choice:
                        yield row
                        if is_ours:
                            return

    def _append(self, line: bytes, is_durable: bool = False) -> None:
        """Append a line. The file is opened each time, so that it can be moved away while the server runs."""
        with self._turn, open(self.path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if (mode := stat.S_IMODE(os.fstat(file.fileno()).st_mode)) & 0o077:  # a rotation may have made it anew
                os.fchmod(file.fileno(), mode & 0o700)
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
        first, second = (file.readline().decode(errors="replace") for _ in range(2))
    # Rotating a log can leave only the end of a line at its start.
    is_an_end = not second and not first.startswith("{") and first.rstrip().endswith("}")
    return is_served_line(first) or is_served_line(second) or is_an_end
