"""Keep checkpoints so that a kill or a full disk loses only the steps since its last whole checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from conftuner_trl.compat import CheckpointHook
from conftuner_trl.distributed import print_main, run_on_main
from conftuner_trl.storage import saving, write_text

_WHOLE = "_complete"


class WholeCheckpoints(CheckpointHook):
    """Goes before a trainer in a class's bases. It notes in each checkpoint that it was written to the end."""

    def write_checkpoint(self: Any, write: Callable[[], None]) -> None:
        """Write one, and then list its files' sizes in it."""
        checkpoint = Path(self.args.output_dir) / f"checkpoint-{self.state.global_step}"
        with saving(self.args.output_dir):
            write()
        self.accelerator.wait_for_everyone()
        if self.args.should_save and checkpoint.exists():
            write_text(checkpoint / _WHOLE, _sizes(checkpoint))


def last_checkpoint(args: Any) -> str | None:
    """The checkpoint that the training `args` name, or else the latest whole one in their `output_dir`."""
    if checkpoint := args.resume_from_checkpoint or run_on_main(lambda: _last_whole(Path(args.output_dir))):
        print_main(f"Resuming training from {checkpoint}.")
    return checkpoint


def _sizes(checkpoint: Path) -> str:
    files = sorted(path for path in checkpoint.rglob("*") if path.is_file() and path.name != _WHOLE)
    return "".join(f"{path.relative_to(checkpoint).as_posix()} {path.stat().st_size}\n" for path in files)


def _last_whole(folder: Path) -> str | None:
    marked = [marker.parent for marker in folder.glob(f"checkpoint-*/{_WHOLE}")]
    for checkpoint in sorted(marked, key=lambda path: -int(path.name.split("-")[1])):
        listed = (checkpoint / _WHOLE).read_text(encoding="utf-8").splitlines()
        if set(listed) <= set(_sizes(checkpoint).splitlines()):
            return str(checkpoint)
        print_main(f"Skipping {checkpoint}: a file in it is missing or cut short.")
    return None
