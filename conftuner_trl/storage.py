"""Write files so that a crash never leaves half of one, and read them back."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from conftuner_trl.errors import ConfTunerError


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
    """The error to raise when a write fails."""
    cause = getattr(error, "strerror", None) or error
    return ConfTunerError(f"Could not write {path}: {cause}. Everything saved before is intact; fix that and rerun.")


def write_text(path: str | Path, text: str) -> None:
    """Replace the file with UTF-8 text, all at once."""
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: str | Path, value: Any) -> None:
    """Replace the file with indented JSON."""
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, default=str) + "\n")


def write_records(path: str | Path, records: Iterable[Mapping[str, Any]]) -> None:
    """Replace the file with JSON Lines."""
    write_text(path, "".join(json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records))


def read_json(path: str | Path) -> Any:
    """What `write_json` wrote."""
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise _damaged(path, error) from error


def read_own_records(path: str | Path) -> list[Any]:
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


def digest(path: Path) -> str:
    """The SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def default_cache_dir() -> Path:
    """`$CONFTUNER_CACHE`, or else a folder in the Hugging Face cache."""
    from huggingface_hub.constants import HF_HOME

    return Path(os.environ.get("CONFTUNER_CACHE") or Path(HF_HOME) / "conftuner")
