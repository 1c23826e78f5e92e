"""A run's folder: what it records about itself, and when it may be resumed or replaced."""

import platform
import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from .errors import ConfTunerError
from .records import read_json, write_json, write_text

FORMAT_VERSION = 1
_LIBRARIES = ("conftuner-trl", "torch", "transformers", "trl", "peft", "accelerate", "bitsandbytes", "datasets")
_RESULTS = ("metrics.json", "report.html", "adapter_*", "conftuner.json", "_records", "checkpoint-*")
_WHOLE = "_complete"
# Settings that a rerun may change, since they don't decide the result.
_INCIDENTAL = {
    "output_dir",
    "overwrite_output_dir",
    "resume_from_checkpoint",
    "cache_dir",
    "generation_batch_size",
    "frozen_cache_gb",
    "activation_checkpointing",
    "logging_steps",
    "report_to",
    "push_to_hub",
    "hub_model_id",
}


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.manifest = self.path / "run.json"

    def open(self, settings: dict[str, Any], fingerprints: dict[str, str], overwrite: bool) -> str:
        """Claim the folder. Returns how far this same run had got: new, started, trained or finished."""
        earlier = read_json(self.manifest) if self.manifest.exists() and not overwrite else None
        if earlier:
            if earlier["format_version"] > FORMAT_VERSION:
                raise ConfTunerError(f"{self.path} was written by a newer conftuner-trl. Upgrade to open it.")
            then, now = earlier["recipe"] | earlier["fingerprints"], settings | fingerprints
            changed = sorted(key for key in {*then, *now} - _INCIDENTAL if then.get(key) != now.get(key))
            if not changed:
                return str(earlier["stage"])
        results = [path for pattern in _RESULTS for path in self.path.glob(pattern)]
        if not overwrite and any(not earlier or path.name != "_records" for path in results):
            reason = f"a run with a different {', '.join(changed)}" if earlier else "other results"
            raise ConfTunerError(
                f"{self.path} holds {reason}. Choose another --output_dir, or add --overwrite_output_dir to replace it."
            )
        self.manifest.unlink(missing_ok=True)
        for path in results:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        versions = {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}
        manifest = {"stage": "started", "recipe": settings, "fingerprints": fingerprints, "versions": versions}
        write_json(self.manifest, {"format_version": FORMAT_VERSION} | manifest)
        return "new"

    def record(self, **entries: Any) -> None:
        write_json(self.manifest, read_json(self.manifest) | entries)

    def records_path(self, name: str) -> Path:
        # The underscore keeps users' questions out of what the trainer uploads.
        return self.path / "_records" / f"{name}.jsonl"

    def last_checkpoint(self) -> str | None:
        """The latest checkpoint that was written to the end."""
        whole = [marker.parent for marker in self.path.glob(f"checkpoint-*/{_WHOLE}")]
        return str(max(whole, key=lambda path: int(path.name.split("-")[1]))) if whole else None


class MarkWholeCheckpoints(TrainerCallback):
    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        args.distributed_state.wait_for_everyone()
        if args.should_save:
            write_text(Path(args.output_dir) / f"checkpoint-{state.global_step}" / _WHOLE, "")
