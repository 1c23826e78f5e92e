"""`--log`: each rated reply as a row that can be labelled and trained on."""

import json
import logging
import os
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.prompting.json_replies import turn_with_calls
from conftuner_trl.records import Record
from conftuner_trl.storage import resolved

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
        self._append(b"")

    def write(self, request_id: str, record: Record) -> None:
        """Add a row whose `correct` is left to be filled in. A failure doesn't fail the request."""
        row = {"id": request_id, "served_at": datetime.now(UTC).isoformat(timespec="seconds"), "correct": None}
        kept = {key: value for key in _RECORD_KEYS if (value := record.get(key)) not in (None, [])}
        if calls := record.get("tool_calls"):  # as a turn, so that training writes them as the chat template does
            kept["messages"] = [*record["messages"], turn_with_calls(str(kept.pop("response")), calls)]
        try:
            self._append(json.dumps(row | kept, ensure_ascii=False).encode() + b"\n")
        except OSError as error:
            logger.warning(f"Could not write to {self.path}: {error.strerror}. A reply is missing from it.")

    def _append(self, line: bytes) -> None:
        """The file is opened each time, so that it can be moved away for labelling while the server runs."""
        with open(self.path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.seek(max(0, file.tell() - 1))
            file.write(line if file.read(1) in (b"", b"\n") else b"\n" + line)


def _is_log(path: Path) -> bool:
    with path.open("rb") as file, suppress(ValueError):
        return isinstance(row := json.loads(file.readline()), dict) and "served_at" in row
    return False
