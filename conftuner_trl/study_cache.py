"""Keep what the passes before training find, so that a resumed or repeated run skips them."""

import io
import logging
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from .distributed import on_main
from .records import fingerprint, replacing

logger = logging.getLogger(__name__)
# Raise this with any change to what `study` or `fit_probes` compute.
_VERSION = 2
Result = TypeVar("Result")


def remembered(folder: str | Path | None, depends_on: Any, compute: Callable[[], Result]) -> Result:
    """Every process calls this, and all of them `compute` or none does."""
    if folder is None:
        return compute()
    path = Path(folder) / f"{fingerprint([_VERSION, depends_on])}.pt"
    result = on_main(lambda: _load(path))
    if result is None:
        result = compute()
        on_main(lambda: _save(path, result))
    return result


def _load(path: Path) -> Any:
    try:
        return torch.load(path, weights_only=True) if path.exists() else None
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError):
        logger.warning(f"{path} is damaged; it is computed again.")
        return None


def _save(path: Path, result: Any) -> None:
    # Written through Python, so that a full disk is an OSError.
    buffer = io.BytesIO()
    torch.save(result, buffer)
    with replacing(path) as scratch:
        scratch.write_bytes(buffer.getbuffer())
