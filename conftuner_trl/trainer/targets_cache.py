"""Keep what the passes before training find, so that a resumed or repeated run skips them."""

import io
import logging
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from conftuner_trl.distributed import run_on_main
from conftuner_trl.storage import fingerprint, replacing

logger = logging.getLogger(__name__)
# Raise this with any change to what `compute_targets` or `fit_probes` compute.
_VERSION = 5
Result = TypeVar("Result")


def cached_tensors(folder: str | Path | None, depends_on: Any, compute: Callable[[], Result]) -> Result:
    """What `compute` gives, stored in `folder` under a digest of `depends_on`.

    Every process calls this, and all of them `compute` or none does.
    """
    if folder is None:
        return compute()
    path = Path(folder) / f"{fingerprint([_VERSION, depends_on])}.pt"
    result = run_on_main(lambda: _load(path))
    if result is None:
        result = compute()
        run_on_main(lambda: _save(path, result))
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
