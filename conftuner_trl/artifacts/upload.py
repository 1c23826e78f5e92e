"""Upload an adapter with its card, and never the questions or answers that lie beside it."""

import json
import logging
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi, get_token, snapshot_download
from huggingface_hub.utils import validate_repo_id

from conftuner_trl.artifacts.card import DIAGRAM, write_card
from conftuner_trl.artifacts.metadata import FILE_NAME, read_metadata
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.storage import read_json, write_text

logger = logging.getLogger(__name__)
# Only these leave the folder. The records, the report and run.json hold questions or local paths.
MODEL_FILES = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "model*.safetensors",
    "model.safetensors.index.json",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    FILE_NAME,
    "calibration.json",
    "checks.json",
    "threshold.json",
)


def model_folder(name: str, revision: str | None = None) -> Path:
    """The folder of that name, or else one with the model's files from the Hub."""
    return Path(
        name if Path(name).is_dir() else snapshot_download(name, revision=revision, allow_patterns=list(MODEL_FILES))
    )


@dataclass(frozen=True)
class Destination:
    """`base_model` is the Hub id of a base model that training loaded from a folder."""

    repo_id: str
    private: bool | None = None
    revision: str | None = None
    base_model: str | None = None
    token: str | None = field(default=None, repr=False)

    @classmethod
    def of(cls, args: Any, base_model: str | None = None) -> "Destination":
        """The destination that a trainer's `hub_*` arguments name."""
        repo_id = args.hub_model_id or Path(args.output_dir).absolute().name
        return cls(repo_id, args.hub_private_repo, args.hub_revision, base_model, args.hub_token)

    def flags(self) -> list[str]:
        """The same destination, for `conftuner push`."""
        named = {"--hub_model_id": self.repo_id, "--hub_revision": self.revision, "--hub_base_model": self.base_model}
        words = [word for flag, value in named.items() if value for word in (flag, value)]
        return [*words, "--hub_private_repo"] if self.private else words

    def check(self) -> None:
        """Stop a run that could never upload. A Hub that is merely down may be back by the end."""
        try:
            repo_id = self.create()
            # Creating a repository that exists succeeds even with a token that can only read.
            with self._refusal():
                HfApi(token=self.token).auth_check(repo_id, write=True)
        except ConfTunerError:
            raise
        except Exception as error:
            logger.warning(f"Could not check access to the Hub ({error}). The upload will be tried after training.")

    def create(self) -> str:
        """Make sure that the repository exists, and return its full id."""
        if not (self.token or get_token()):
            raise ConfTunerError("Uploading needs a Hub token with write access. Run `hf auth login`, or set HF_TOKEN.")
        try:
            validate_repo_id(self.repo_id)
        except ValueError as error:
            raise ConfTunerError(f"hub_model_id must look like name or org/name. {error}") from error
        with self._refusal():
            return HfApi(token=self.token).create_repo(self.repo_id, private=self.private, exist_ok=True).repo_id

    @contextmanager
    def _refusal(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
                raise ConfTunerError(
                    f"The Hub token may not write to {self.repo_id}. Check hub_model_id and the token's permissions."
                ) from error
            raise


def push(folder: Path, destination: Destination) -> str:
    """Upload in one commit, and return the repository's id. The folder is only read."""
    read_metadata(str(folder.resolve()))
    files = {path.name: path for pattern in MODEL_FILES for path in folder.glob(pattern)}
    try:
        repo_id = destination.create()
        with tempfile.TemporaryDirectory() as scratch:
            staged = Path(scratch)
            _stage_settings(files, staged, destination.base_model)
            write_card(staged, folder, repo_id)
            files |= {name: staged / name for name in (FILE_NAME, "adapter_config.json", "README.md", DIAGRAM)}
            additions = [CommitOperationAdd(name, path) for name, path in files.items() if path.exists()]
            api = HfApi(token=destination.token)
            if destination.revision:
                api.create_branch(repo_id, branch=destination.revision, exist_ok=True)
            api.create_commit(repo_id, additions, commit_message="Upload with ConfTuner", revision=destination.revision)
    except ConfTunerError:
        raise
    except Exception as error:  # the client raises its own errors, its HTTP library's and ValueError
        retry = shlex.join(["conftuner", "push", str(folder), *destination.flags()])
        raise ConfTunerError(f"The upload failed: {error} Nothing is lost. Retry with: {retry}") from error
    return repo_id


def _stage_settings(files: dict[str, Path], staged: Path, base_model: str | None) -> None:
    """Copies of the two files that say where the base model is."""
    for name in {FILE_NAME, "adapter_config.json"}.intersection(files):
        settings = read_json(files[name])
        if base_model and name == FILE_NAME:
            settings["base_model"] |= {"model_name_or_path": base_model, "model_revision": None}
        elif base_model:
            settings["base_model_name_or_path"] = base_model
        write_text(staged / name, json.dumps(settings, indent=2))
