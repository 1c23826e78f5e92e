"""Write files so that a crash never leaves half of one, and read them back."""

import hashlib
import json
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from safetensors import SafetensorError

from conftuner_trl.errors import ConfTunerError

_SCRATCH = "_conftuner-unfinished"
_SURROGATE = re.compile("[\ud800-\udfff]")
_withheld = 0


def resolved(path: str | Path) -> Path:
    """Where a write to `path` will land. The system can't follow `missing/../file` until `missing` has been made."""
    return Path(os.path.realpath(path))


@contextmanager
def withholding(bits: int) -> Iterator[None]:
    """Clear these mode bits in whatever this process creates, or replaces through `replacing`, during the block."""
    global _withheld
    umask, before = os.umask(0o077), _withheld
    os.umask(umask | bits)
    _withheld |= bits
    try:
        yield
    finally:
        _withheld = before
        os.umask(umask)


def withheld() -> int:
    """The mode bits that `withholding` is clearing now."""
    return _withheld


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path to write to. Once the block has finished, it replaces the file that `path` leads to.

    A file that is replaced keeps its mode, less any bits that are `withheld`.
    """
    target = resolved(path)
    scratch = scratch_beside(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            scratch.touch()
            if target.exists():  # before there is any content, which may be private
                scratch.chmod(target.stat().st_mode & ~_withheld | stat.S_IWUSR)
            yield scratch
            if target.exists():
                scratch.chmod(target.stat().st_mode & ~_withheld)
            scratch.replace(target)
        finally:
            with suppress(OSError):
                scratch.unlink()
    except OSError as error:
        raise write_error(path, error) from error


def scratch_beside(target: Path) -> Path:
    """A name for this process to build `target` under. Those that killed processes left for it are deleted."""
    stem = f"{_SCRATCH}-{fingerprint(target.name)}"
    for left in target.parent.glob(f"{stem}-[0-9]*"):
        if not psutil.pid_exists(int(left.name.removeprefix(f"{stem}-").partition(".")[0])):
            shutil.rmtree(left, ignore_errors=True) if left.is_dir() else left.unlink(missing_ok=True)
    return target.with_name(f"{stem}-{os.getpid()}{target.suffix}")


def depth(value: Any) -> int:
    """How deeply lists and mappings are nested in the value."""
    level, count = [value], 0
    while containers := [item for item in level if isinstance(item, list | dict)]:
        level = [item for outer in containers for item in (outer.values() if isinstance(outer, dict) else outer)]
        count += 1
    return count


def well_formed(value: Any) -> Any:
    """The value, with U+FFFD for each half of a surrogate pair in its text. Such a half can't be encoded."""
    if isinstance(value, str):
        return (
            value.encode("utf-16", "surrogatepass").decode("utf-16", "replace") if _SURROGATE.search(value) else value
        )
    if isinstance(value, dict):
        return {well_formed(key): well_formed(item) for key, item in value.items()}
    return list(map(well_formed, value)) if isinstance(value, list) else value


def write_error(path: str | Path, error: Exception) -> ConfTunerError:
    """The error to raise when a write fails."""
    cause = getattr(error, "strerror", None) or error
    return ConfTunerError(f"Could not write {path}: {cause}. Everything saved before is intact; fix that and rerun.")


def write_text(path: str | Path, text: str) -> None:
    """Replace the file with UTF-8 text, all at once."""
    with replacing(path) as scratch:
        scratch.write_text(well_formed(text), encoding="utf-8")


def write_json(path: str | Path, value: Any) -> None:
    """Replace the file with indented JSON."""
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, default=str) + "\n")


def write_records(path: str | Path, records: Iterable[Mapping[str, Any]]) -> None:
    """Replace the file with JSON Lines."""
    write_text(path, "".join(json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records))


def read_json(path: str | Path) -> Any:
    """The value in a JSON file that this package wrote."""
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise _damaged(path, error) from error


def read_own_records(path: str | Path) -> list[Any]:
    """The records in a JSON Lines file that this package wrote."""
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


@contextmanager
def saving(folder: str | Path) -> Iterator[None]:
    """Turn any failure to write a model's files into an error that names the folder."""
    try:
        yield
    except Exception as error:
        # For a full disk, torch.save raises a RuntimeError, and the tokenizers library a bare Exception.
        if isinstance(error, OSError | SafetensorError | RuntimeError) or type(error) is Exception:
            raise write_error(folder, error) from error
        raise
