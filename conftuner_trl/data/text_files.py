"""Read a file as text."""

from pathlib import Path

from conftuner_trl.errors import ConfTunerError


def file_text(path: Path, encoding: str | None) -> str:
    """The text of a file, without any byte-order mark."""
    try:
        return path.read_text(encoding=encoding or "utf-8").removeprefix("\ufeff")
    except LookupError as error:
        raise ConfTunerError(f"Unknown encoding {encoding!r}. Give one such as utf-8, cp1252 or utf-16.") from error
    except UnicodeError as error:
        line = getattr(error, "object", b"").count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise ConfTunerError(
            f"{path}, line {line}: not {encoding or 'UTF-8'} text. Name its encoding with --encoding: Excel saves CSV "
            "as cp1252 in western Europe and the Americas, and Unicode text as utf-16."
        ) from error
