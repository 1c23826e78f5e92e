"""A run's folder: what it records about itself, and when it may be resumed or replaced."""

import platform
import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.models.roles import ROLES
from conftuner_trl.records import Record, labelled
from conftuner_trl.storage import read_json, read_own_records, write_json

FORMAT_VERSION = 1
_LIBRARIES = ("conftuner-trl", "torch", "transformers", "trl", "peft", "accelerate", "bitsandbytes", "datasets")
_TRAINING = ("adapter_*", "conftuner.json", "checkpoint-*", "_sft")
_RESULTS = ("metrics.json", "report.html", "_records", *_TRAINING)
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
    "save_steps",
    "save_total_limit",
    "ddp_timeout",
    "max_failed_share",
    "report_to",
    "push_to_hub",
    "hub_model_id",
    "hub_private_repo",
    "hub_revision",
    "hub_base_model",
    "endpoint_concurrency",
    "endpoint_retries",
    "endpoint_timeout",
    *(f"{role}_key_env" for role in ROLES),
}


class RunFolder:
    """The `output_dir` of a run. Its manifest, run.json, says which run it holds and how far that has got."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.manifest = self.path / "run.json"

    def read(self) -> dict[str, Any] | None:
        """The manifest, or None if the folder has none."""
        manifest = read_json(self.manifest) if self.manifest.exists() else None
        if manifest and manifest["format_version"] > FORMAT_VERSION:
            raise ConfTunerError(f"{self.path} was written by a newer conftuner-trl. Upgrade to open it.")
        return manifest and {"method": _method_of_early_run(manifest["resolved_recipe"])} | manifest

    def open(self, manifest: dict[str, Any], overwrite: bool) -> str:
        """Claim the folder. Returns how far this same run had got: new, started, trained or finished."""
        adapter = manifest["recipe"].get("adapter")
        if adapter and Path(adapter).resolve() == self.path.resolve():
            raise ConfTunerError(f"{self.path} holds the adapter to evaluate. Choose another --output_dir.")
        earlier = self._earlier(overwrite)
        if earlier:
            then, now = (side["recipe"] | side["fingerprints"] for side in (earlier, manifest))
            changed = sorted(key for key in {*then, *now} - _INCIDENTAL if then.get(key) != now.get(key))
            # A checkpoint belongs to one way of splitting the batch.
            mid_training = earlier["stage"] == "started" and self.has_training()
            if mid_training and earlier.get("launch", manifest["launch"]) != manifest["launch"]:
                changed.append("launch (devices or processes)")
            # A crashed run is resumed even by a command that overwrites: it is the run that the command began.
            if not changed and not (overwrite and earlier["stage"] == "finished"):
                if earlier["recipe"] != manifest["recipe"]:
                    self.record(recipe=manifest["recipe"])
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
        write_json(
            self.manifest, {"format_version": FORMAT_VERSION, "stage": "started", "versions": versions} | manifest
        )
        return "new"

    def _earlier(self, overwrite: bool) -> dict[str, Any] | None:
        try:
            return self.read()
        except ConfTunerError:
            if overwrite:
                return None
            raise

    def record(self, **entries: Any) -> None:
        """Add entries to the manifest."""
        write_json(self.manifest, read_json(self.manifest) | entries)

    def records_path(self, name: str) -> Path:
        """Where the records called `name`, such as `train` or `SET/tuned`, are kept."""
        return self.path / "_records" / f"{name}.jsonl"

    def has_training(self) -> bool:
        """Whether training has saved anything here."""
        return any(any(self.path.glob(pattern)) for pattern in _TRAINING)

    def training_records(self) -> list[Record]:
        """The graded answers that the adapter was trained on, if this folder has them."""
        path = self.records_path("train")
        return labelled(read_own_records(path)) if path.exists() else []


def _method_of_early_run(settings: dict[str, Any]) -> dict[str, Any]:
    """The `method` entry, for a run.json that was written without one."""
    name, samples = settings.get("method", "conftuner"), settings.get("num_samples")
    counts = {"conftuner": (1, 1), "ensemble": (0, samples)}.get(name, (samples, 1))
    return {"name": name, "training_samples_each": counts[0], "replies_per_question": counts[1]}
