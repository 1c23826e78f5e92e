"""A run's folder: what it records about itself, and when it may be resumed or replaced."""

import filecmp
import os
import platform
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.hub.run_files import digests, own_files, run_paths
from conftuner_trl.migrations import UNRECORDED_SETTINGS, upgraded_manifest
from conftuner_trl.models.roles import ROLES
from conftuner_trl.records import Record
from conftuner_trl.storage import read_json, read_own_records, resolved, write_error, write_json

FORMAT_VERSION = 2
# The folder, inside a run's, in which the run that is to replace it is built.
_REPLACEMENT = "_conftuner-replacement"
_LIBRARIES = ("conftuner-trl", "torch", "transformers", "trl", "peft", "accelerate", "bitsandbytes", "datasets")
_TRAINING = ("adapter_model.safetensors", "conftuner.json", "checkpoint-[0-9]*", "_sft")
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
    """The `output_dir` of a run. Its manifest, run.json, says which run it holds and how far that has got.

    A run that overwrites another is built in a folder inside the other's, which stays as it is until the new run has
    finished. So a job writes to the folder that `open` returns, and calls `put_in_place` on that at its end.

    Attributes:
        path: where the run's files are.
        final_path: where they will be once the run has finished. It is `path`, unless the run is a replacement.
    """

    def __init__(self, path: str) -> None:
        self.path = resolved(path) if ".." in Path(path).parts else Path(path)
        self.final_path = self.path.parent if self.path.name == _REPLACEMENT else self.path
        self.manifest = self.path / "run.json"

    def read(self) -> dict[str, Any] | None:
        """The manifest, or None if the folder has none."""
        if not self.manifest.exists():
            return None
        manifest = read_json(self.manifest)
        if not isinstance(manifest, dict) or not {"format_version", "stage", "recipe"} <= set(manifest):
            raise ConfTunerError(f"{self.manifest} was written by another program. Choose another folder.")
        if manifest["format_version"] > FORMAT_VERSION:
            raise ConfTunerError(f"{self.path} was written by a newer conftuner-trl. Upgrade to open it.")
        return upgraded_manifest(manifest)

    def trained_run(self) -> dict[str, Any] | None:
        """The manifest, if the run in here has finished or has trained, so that it must go on as it began."""
        earlier = self.read()
        return earlier if earlier and (earlier["stage"] == "finished" or self.has_training()) else None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep any other run out of the folder. The system frees the lock of a process that is killed."""
        lock = FileLock(self.path / "_lock", blocking=False, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            raise ConfTunerError(
                f"Another run is writing to {self.path}. Wait for it, or choose another --output_dir."
            ) from None
        except OSError as error:
            if (self.read() or {}).get("stage") != "finished":  # a finished run may lie on a read-only disk
                raise write_error(self.path, error) from error
        try:
            yield
        finally:
            with suppress(OSError):
                Path(lock.lock_file).unlink()
            lock.release()

    def open(self, manifest: dict[str, Any], overwrite: bool, inputs: Collection[str] = ()) -> tuple["RunFolder", str]:
        """Claim the folder for the run that `manifest` describes.

        Only an earlier run's own files are ever deleted, and none that is among the `inputs`.

        Returns:
            The folder to write the run to, and how far this same run had got: new, started, trained or finished.
        """
        for key, held in (("adapter", "adapter to evaluate"), ("model_name_or_path", "base model")):
            if (folder := manifest["recipe"].get(key)) and Path(folder).resolve() == self.path.resolve():
                raise ConfTunerError(f"{self.path} holds the {held}. Choose another --output_dir.")
        replacement = RunFolder(str(self.path / _REPLACEMENT))
        was_moved_in = replacement.put_in_place().path == self.path  # it had finished, and was stopped while moving
        earlier = self._earlier(overwrite, manifest["tasks"])
        changed = self._changes(earlier, manifest) if earlier else []
        is_finished = earlier is not None and earlier["stage"] == "finished"
        # A crashed run is resumed even by a command that overwrites: it is the run that the command began.
        resumes = earlier and not changed and not (overwrite and is_finished and not was_moved_in)
        own = own_files(self.path, earlier) if earlier else []
        if not (resumes and is_finished):
            self._check_nothing_is_lost(own, manifest["tasks"], inputs)
        if earlier and resumes:
            if earlier["recipe"] != manifest["recipe"]:
                self.record(recipe=manifest["recipe"])
            return self, str(earlier["stage"])
        # Records alone can be made again from the cache, and a replacement that never finished is nobody's model.
        if self.path == self.final_path and any(not name.startswith("_records/") for name in own):
            if not overwrite:
                raise ConfTunerError(
                    f"{self.path} holds a run with a different {', '.join(changed)}. Choose another --output_dir, or "
                    "add --overwrite_output_dir to replace it."
                )
            return replacement.open(manifest, overwrite, inputs)
        self._delete(own)
        versions = {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}
        write_json(
            self.manifest, {"format_version": FORMAT_VERSION, "stage": "started", "versions": versions} | manifest
        )
        return self, "new"

    def put_in_place(self) -> "RunFolder":
        """If this is a finished replacement, move it over the run that it replaces. Returns where the run is now.

        Files are only deleted and renamed, which needs no room on the disk. If that is interrupted, the next `open`
        completes it. Meanwhile the folder has no conftuner.json, so that nothing loads a mixture of the two runs.
        """
        manifest = self._earlier(True, ()) if self.path != self.final_path else None
        if not manifest or manifest["stage"] != "finished":
            return self
        final = RunFolder(str(self.final_path))
        earlier = final._earlier(True, manifest["tasks"])
        old = own_files(final.path, earlier) if earlier else []
        new = [path.relative_to(self.path).as_posix() for path in self.path.rglob("*") if path.is_file()]
        for name in set(new) - {*old, self.manifest.name}:
            if (final.path / name).exists() and not filecmp.cmp(final.path / name, self.path / name, shallow=False):
                raise ConfTunerError(
                    f"{final.path / name} would be replaced, and the earlier run didn't write it, or it has been "
                    f"edited since. Move it, and run the same command again. The new run waits in {self.path}."
                )
        # An adapter goes last, since an unfinished run's other files are known by it.
        final._delete(sorted(old, key=lambda name: (name != "conftuner.json", name.startswith("adapter_"))))
        final.manifest.unlink(missing_ok=True)
        for name in sorted(new, key=lambda name: (name == self.manifest.name, name == "conftuner.json")):
            (final.path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self.path / name, final.path / name)
        shutil.rmtree(self.path)
        return final

    def _delete(self, names: Iterable[str]) -> None:
        for name in names:
            (self.path / name).unlink()
            with suppress(OSError):  # it stops at the first folder that holds anything, such as the manifest's
                os.removedirs((self.path / name).parent)

    def _changes(self, earlier: dict[str, Any], manifest: dict[str, Any]) -> list[str]:
        """The settings and fingerprints that make this another run than the earlier one."""
        then, now = (side["recipe"] | side["fingerprints"] for side in (earlier, manifest))
        keys = {*then, *now, *UNRECORDED_SETTINGS} - _INCIDENTAL
        # A key that only one side gives is no change if the other has that value by default.
        then, now = (
            UNRECORDED_SETTINGS | earlier.get("resolved_recipe", {}) | then,
            UNRECORDED_SETTINGS | manifest["resolved_recipe"] | now,
        )
        changed = sorted(key for key in keys if then.get(key) != now.get(key))
        # A checkpoint belongs to one way of splitting the batch.
        mid_training = earlier["stage"] == "started" and self.has_training()
        if mid_training and earlier.get("launch", manifest["launch"]) != manifest["launch"]:
            changed.append("launch (devices or processes)")
        return changed

    def reach(self, stage: str, **entries: Any) -> None:
        """Record that the run has reached a stage, and which files it has written."""
        self.record(stage=stage, files=digests(self.path, read_json(self.manifest)["tasks"]), **entries)

    def _earlier(self, overwrite: bool, set_names: Collection[str]) -> dict[str, Any] | None:
        """The manifest that is there. One of ours that is cut short is replaced if the user says so."""
        try:
            return self.read()
        except ConfTunerError:
            if overwrite and re.match(rb'\{\n  "format_version": \d', self.manifest.read_bytes()):
                return {"recipe": {}, "fingerprints": {}, "stage": "damaged", "tasks": set_names}
            raise

    def check_no_file_was_added(self) -> None:
        """Refuse to go on if, since `open`, the user has put a file where the run has yet to write."""
        manifest = read_json(self.manifest)
        self._check_nothing_is_lost(own_files(self.path, manifest), manifest["tasks"], ())

    def _check_nothing_is_lost(self, own: list[str], set_names: Collection[str], inputs: Iterable[str]) -> None:
        paths = run_paths(self.path, set_names)
        used = [source for source in map(resolved, inputs) if source.exists()]
        for name in {*paths, *own}:
            if any((self.path / name).samefile(source) for source in used):
                raise ConfTunerError(
                    f"{self.path / name} is an input, and would be replaced. Choose another --output_dir."
                )
        if foreign := [name for name in paths if name not in own]:
            raise ConfTunerError(
                f"{self.path / foreign[0]} would be replaced, and this run didn't write it, or it has been edited "
                "since. Move it, or choose another --output_dir."
            )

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
        """The answers that the adapter was trained on, graded or not, if this folder has them."""
        path = self.records_path("train")
        return read_own_records(path) if path.exists() else []
