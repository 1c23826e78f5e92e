"""Run a trainer so that a kill or a full disk loses only the steps since its last whole checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import TrainerCallback

from conftuner_trl.compat import wrap_checkpoint_saving
from conftuner_trl.distributed import print_main, run_on_main
from conftuner_trl.storage import write_error, write_text

_WHOLE = "_complete"


def fit(trainer: Any) -> None:
    """Train, from the latest checkpoint that was written to the end."""
    folder = Path(trainer.args.output_dir)
    trainer.add_callback(_MarkWholeCheckpoints())
    if checkpoint := trainer.args.resume_from_checkpoint or run_on_main(lambda: _last_checkpoint(folder)):
        print_main(f"Resuming training from {checkpoint}.")
    wrap_checkpoint_saving(trainer, lambda: saving(folder))
    trainer.train(resume_from_checkpoint=checkpoint)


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


def _sizes(checkpoint: Path) -> str:
    files = sorted(path for path in checkpoint.rglob("*") if path.is_file() and path.name != _WHOLE)
    return "".join(f"{path.relative_to(checkpoint).as_posix()} {path.stat().st_size}\n" for path in files)


def _last_checkpoint(folder: Path) -> str | None:
    marked = [marker.parent for marker in folder.glob(f"checkpoint-*/{_WHOLE}")]
    for checkpoint in sorted(marked, key=lambda path: -int(path.name.split("-")[1])):
        listed = (checkpoint / _WHOLE).read_text(encoding="utf-8").splitlines()
        if set(listed) <= set(_sizes(checkpoint).splitlines()):
            return str(checkpoint)
        print_main(f"Skipping {checkpoint}: a file in it is missing or cut short.")
    return None


class _MarkWholeCheckpoints(TrainerCallback):
    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        checkpoint = Path(args.output_dir) / f"checkpoint-{state.global_step}"
        args.distributed_state.wait_for_everyone()
        if args.should_save:
            write_text(checkpoint / _WHOLE, _sizes(checkpoint))
