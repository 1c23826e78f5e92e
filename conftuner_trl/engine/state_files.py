"""Tensors that a base model computed for a row, kept on disk for later stages and later runs."""

import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from conftuner_trl.storage import fingerprint

# Raise this with any change to what is stored.
_VERSION = 2
# A full cache is cut down to this share of its budget, so that a new run has room.
_TRIMMED_SHARE = 0.5


class StateFiles:
    """Files under `root`, for the model with the fingerprint `model`. All models' files share `budget` bytes.

    Anything can be computed again, so a file that is missing or can't be written is no error.
    """

    def __init__(self, root: Path, model: str, budget: int) -> None:
        self.folder, self.budget = root / model, budget
        files = []
        for path in root.glob("*/*.safetensors"):
            with suppress(OSError):  # another process may be trimming too
                files.append((path.stat().st_mtime, path.stat().st_size, path))
        self.used = sum(size for _, size, _ in files)
        if self.used > 0.95 * budget:
            for _, size, path in sorted(files):
                if self.used > _TRIMMED_SHARE * budget:
                    path.unlink(missing_ok=True)
                    self.used -= size

    def has(self, key: Any) -> bool:
        """Whether there is a file for the key."""
        return self._path(key).exists()

    def load(self, key: Any) -> dict[str, Tensor] | None:
        """The tensors stored under the key, if they are there and whole."""
        with suppress(OSError, SafetensorError):
            return load(self._path(key).read_bytes())
        return None

    def save(self, key: Any, tensors: dict[str, Tensor]) -> None:
        """Store the tensors if there is room."""
        path = self._path(key)
        if not path.exists() and self.used + sum(tensor.nbytes for tensor in tensors.values()) <= self.budget:
            content = save({name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()})
            scratch = path.with_stem(uuid.uuid4().hex)
            with suppress(OSError):
                self.folder.mkdir(parents=True, exist_ok=True)
                scratch.write_bytes(content)
                scratch.replace(path)
            self.used += len(content)

    def _path(self, key: Any) -> Path:
        return self.folder / f"{fingerprint([_VERSION, key])}.safetensors"
