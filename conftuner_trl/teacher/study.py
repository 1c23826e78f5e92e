"""The precompute pass: the starting model reads the training rows. Results are stored, so a resumed run skips it."""

import io
import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from tqdm.auto import tqdm

from conftuner_trl.distributed import map_across_processes, run_on_main
from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.rows.layout import RowLayout
from conftuner_trl.rows.row import LabelledRow, row_tasks
from conftuner_trl.storage import fingerprint, replacing

logger = logging.getLogger(__name__)
# Raise this with any change to what the passes compute.
_VERSION = 9
Result = TypeVar("Result")


@dataclass
class Study:
    """The inputs of the precompute pass, which runs before training, and its cache. All processes run it together.

    Attributes:
        forward: the starting model.
        rows: the training rows.
        layouts: each row's tokens and confidence positions, as training will run it.
        levels: the scale's tokens.
        stop: the tokens that end a reply, if the model will learn to write a confidence in their place.
        folder: where results are kept, for this starting model alone.
        is_trial: whether the passes are only tried, with no progress bar and with probes for one layer at a time.
    """

    forward: CachedForward
    rows: Sequence[LabelledRow]
    layouts: Sequence[RowLayout]
    levels: LevelTree
    stop: Sequence[int] = ()
    folder: str | Path | None = None
    is_trial: bool = False

    def progress(self, desc: str) -> str | None:
        """`desc` if this process should show a progress bar with that title, or else None."""
        return desc if PartialState().is_main_process and not self.is_trial else None

    def read(self, reader: Callable[..., Iterator[tuple[int, Result]]]) -> list[Result]:
        """What `reader` finds for each row. It is given a process's rows and layouts, and yields in any order."""

        def read_share(share: Sequence[int]) -> list[Result]:
            found = reader([self.rows[i] for i in share], [self.layouts[i] for i in share])
            desc = self.progress("Reading the training answers")
            by_index = dict(tqdm(found, desc, len(share), disable=not desc, mininterval=1))
            return [by_index[i] for i in range(len(share))]

        self.forward.model.eval()
        return map_across_processes(read_share, range(len(self.rows)))

    def kept(self, name: Any, compute: Callable[[], Result]) -> Result:
        """What `compute` gives for these rows, stored under `name`. Either every process computes it, or none."""
        if self.folder is None:
            return compute()
        rows = [row.to_dict() | {"task": None} for row in self.rows]  # a file's name changes nothing
        depends_on = [
            _VERSION,
            name,
            rows,
            row_tasks(self.rows),
            self.stop,
            self.levels.paths,
            self.forward.invocation_length,
        ]
        path = Path(self.folder) / f"{fingerprint(depends_on)}.pt"
        if (result := run_on_main(lambda: _load(path))) is None:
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
