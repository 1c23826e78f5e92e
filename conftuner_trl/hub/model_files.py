"""Which files make up a saved model, and where they are."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import snapshot_download

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.hub.metadata import FILE_NAME
from conftuner_trl.hub.run_folder import RunFolder

if TYPE_CHECKING:
    from conftuner_trl.hub.upload import Destination

# These hold only for the weights that they were measured on.
_OF_THE_WEIGHTS = ("calibration.json", "checks.json", "threshold.json", "reference.json")
# What a model that also reads images, video or sound needs, beside its tokenizer.
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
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
    *PROCESSOR_FILES,
    FILE_NAME,
    *_OF_THE_WEIGHTS,
)


def model_folder(name: str, revision: str | None = None) -> Path:
    """The folder of that name, or else one with the model's files from the Hub."""
    return Path(
        name if Path(name).is_dir() else snapshot_download(name, revision=revision, allow_patterns=list(MODEL_FILES))
    )


def check_was_trained(folder: str | Path) -> None:
    """Refuse the adapter of a run that failed or was stopped before that adapter had been loaded again and checked."""
    if (RunFolder(str(folder)).read() or {}).get("stage") == "started":
        raise ConfTunerError(
            f"The run in {folder} has not finished training, or its adapter failed the check after saving. Run its "
            "command again."
        )


def remove_weights_files(folder: str) -> None:
    """Delete what was measured on the weights that a folder held before."""
    for name in _OF_THE_WEIGHTS:
        Path(folder, name).unlink(missing_ok=True)


def destination_of(args: Any, base_model: str | None = None) -> "Destination":
    """Where a trainer's `hub_*` arguments say to upload. Only a job that uploads imports the code for it."""
    from conftuner_trl.hub.upload import Destination

    repo_id = args.hub_model_id or Path(args.output_dir).absolute().name
    return Destination(repo_id, args.hub_private_repo, args.hub_revision, base_model, args.hub_token)
