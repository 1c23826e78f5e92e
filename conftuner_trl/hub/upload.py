"""Upload an adapter with its card, and never the questions or answers that lie beside it."""

import logging
import re
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import validate_repo_id

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.hub.card import DIAGRAM, write_card
from conftuner_trl.hub.metadata import FILE_NAME, read_metadata
from conftuner_trl.hub.model_files import MODEL_FILES, check_was_trained
from conftuner_trl.hub.saved_threshold import read_threshold
from conftuner_trl.storage import read_json, write_json

logger = logging.getLogger(__name__)
# The keys under which libraries note where a file was loaded from.
_PLACE = re.compile(r".*(?:_path|_file|_dir)")


@dataclass(frozen=True)
class Destination:
    """The repository is private unless `private` is False.

    `base_model` is the Hub id of a base model that training loaded from a folder.
    """

    repo_id: str
    private: bool | None = None
    revision: str | None = None
    base_model: str | None = None
    token: str | None = field(default=None, repr=False)

    def flags(self) -> list[str]:
        """The flags with which `conftuner push` uploads to this destination."""
        named = {"--hub_model_id": self.repo_id, "--hub_revision": self.revision, "--hub_base_model": self.base_model}
        words = [word for flag, value in named.items() if value for word in (flag, value)]
        return words if self.private is None else [*words, "--hub_private_repo", str(self.private).lower()]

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
        api, is_private = HfApi(token=self.token), self.private is not False
        with self._refusal():
            repo_id = api.create_repo(self.repo_id, private=is_private, exist_ok=True).repo_id
            with _unless_empty():
                if is_private and api.model_info(repo_id).private is False:
                    raise ConfTunerError(
                        f"{repo_id} exists and is public, and an upload holds your prompt and its examples. Make it "
                        "private, or publish with --hub_private_repo false."
                    )
        return repo_id

    def upload(self, folder: Path) -> str:
        """Upload in one commit, which deletes an earlier upload's other files. Returns the repository's id."""
        read_metadata(str(folder.resolve()))
        check_was_trained(folder)
        if threshold := read_threshold(str(folder.resolve())):
            threshold.check_is_for(folder)
        files = {path.name: path for pattern in MODEL_FILES for path in folder.glob(pattern)}
        try:
            repo_id = self.create()
            with tempfile.TemporaryDirectory() as scratch:
                staged = Path(scratch)
                _stage_settings(files, staged, self.base_model)
                write_card(staged, folder, repo_id)
                files |= {path.name: path for path in staged.iterdir()}
                changes: list[Any] = [CommitOperationAdd(name, path) for name, path in files.items()]
                api = HfApi(token=self.token)
                if self.revision:
                    api.create_branch(repo_id, branch=self.revision, exist_ok=True)
                with _unless_empty():
                    for name in set(api.list_repo_files(repo_id, revision=self.revision)) - set(files):
                        if "/" not in name and any(fnmatch(name, pattern) for pattern in (*MODEL_FILES, DIAGRAM)):
                            changes.append(CommitOperationDelete(name))
                api.create_commit(repo_id, changes, commit_message="Upload with ConfTuner", revision=self.revision)
        except ConfTunerError:
            raise
        except Exception as error:  # the client raises its own errors, its HTTP library's and ValueError
            retry = shlex.join(["conftuner", "push", str(folder), *self.flags()])
            raise ConfTunerError(f"The upload failed: {error} Nothing is lost. Retry with: {retry}") from error
        return repo_id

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


@contextmanager
def _unless_empty() -> Iterator[None]:
    """Pass over a repository or a branch that has nothing to show yet."""
    try:
        yield
    except HfHubHTTPError as error:
        if error.response.status_code != 404:
            raise


def _stage_settings(files: dict[str, Path], staged: Path, base_model: str | None) -> None:
    """Copies of the settings files that name no folder of this machine."""
    saved = read_json(files[FILE_NAME])
    base = saved["base_model"]
    if base_model:
        base |= {"model_name_or_path": base_model, "model_revision": None, "is_local": False}
    elif Path(base["model_name_or_path"]).is_absolute():
        base |= {"model_name_or_path": Path(base["model_name_or_path"]).name, "is_local": True}
    write_json(staged / FILE_NAME, saved)
    for name in (name for name in files if name.endswith("config.json")):
        settings = _without_places(read_json(files[name]))
        if name == "adapter_config.json":
            settings["base_model_name_or_path"] = None if base.get("is_local") else base["model_name_or_path"]
        write_json(staged / name, settings)


def _without_places(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_places(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not (_PLACE.fullmatch(key) and isinstance(value, str))
    }
