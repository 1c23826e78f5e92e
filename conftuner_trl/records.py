"""Records, one per question, and writing files so that a crash never leaves half of one."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import ConfTunerError

Record = dict[str, Any]


def has_reply(record: Record) -> bool:
    return record["response"] is not None and not record.get("reply_failure")


def labelled(records: Iterable[Record]) -> list[Record]:
    """The records that can be trained on."""
    return [record for record in records if record["correct"] is not None and has_reply(record)]


def counted(kinds: Counter[str]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in kinds.items())


def failures(records: Iterable[Record]) -> Counter[str]:
    """How often each kind of failed call left a record without a reply, a grade or a rating."""
    keys = ("reply_failure", "judge_failure", "rating_failure")
    return Counter(str(record[key]) for record in records for key in keys if record.get(key))


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path to write to. It replaces `path` only once the block has finished."""
    path = Path(path)
    scratch = path.with_name(f"_{os.getpid()}.{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise write_error(path, error) from error


def write_error(path: str | Path, error: Exception) -> ConfTunerError:
    cause = getattr(error, "strerror", None) or error
    return ConfTunerError(f"Could not write {path}: {cause}. Everything saved before is intact; fix that and rerun.")


def write_text(path: str | Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: str | Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, default=str) + "\n")


def write_records(path: str | Path, records: Iterable[Record]) -> None:
    write_text(path, "".join(json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records))


def read_json(path: str | Path) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise _damaged(path, error) from error


def read_own_records(path: str | Path) -> list[Record]:
    """What `write_records` wrote."""
    try:
        return [json.loads(line) for line in Path(path).read_bytes().splitlines()]
    except ValueError as error:
        raise _damaged(path, error) from error


def _damaged(path: str | Path, error: Exception) -> ConfTunerError:
    return ConfTunerError(f"{path} is damaged ({error}). Restore it from a copy, or start a new run.")


def fingerprint(value: Any) -> str:
    """A short digest that changes whenever `value` does."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:24]
