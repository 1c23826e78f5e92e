"""`threshold.json`: the confidence below which a model abstains, and what that guarantees."""

from dataclasses import asdict, dataclass
from pathlib import Path

from conftuner_trl.artifacts.metadata import read_metadata, read_optional
from conftuner_trl.artifacts.run_folder import RunFolder
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.outputs import writing
from conftuner_trl.storage import digest, write_json

FILE_NAME = "threshold.json"
FORMAT_VERSION = 1
COLUMNS = ("confidence", "calibrated")


@dataclass(frozen=True)
class SavedThreshold:
    """With `probability`, at most `max_error` of the replies whose `column` reaches `threshold` are wrong."""

    threshold: float
    column: str
    max_error: float
    probability: float
    coverage: float
    questions: int


def save_threshold(folder: str, saved: SavedThreshold) -> None:
    """Store the threshold with the model in that folder, in place of any earlier one."""
    if not Path(folder).is_dir():
        raise ConfTunerError(f"{folder} is not a folder. Give the output_dir of a run.")
    read_metadata(folder)
    path, run = Path(folder) / FILE_NAME, RunFolder(folder)
    manifest = run.read()
    with writing("threshold", [path]):
        write_json(path, {"format_version": FORMAT_VERSION} | asdict(saved))
    if manifest and "files" in manifest:  # it goes when the adapter is replaced
        run.record(files=manifest["files"] | {FILE_NAME: digest(path)})


def read_threshold(name: str) -> SavedThreshold | None:
    """The threshold stored with the model in a folder or on the Hub, if it has one."""
    saved = read_optional(name, FILE_NAME, FORMAT_VERSION)
    return SavedThreshold(**{key: saved[key] for key in SavedThreshold.__dataclass_fields__}) if saved else None
