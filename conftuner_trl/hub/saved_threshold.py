"""`threshold.json`: the confidence below which a model abstains, and what that guarantees."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.hub.calibration_file import read_calibration
from conftuner_trl.hub.metadata import read_metadata, read_optional
from conftuner_trl.hub.provenance import rater_name
from conftuner_trl.hub.run_folder import RunFolder
from conftuner_trl.records import Record
from conftuner_trl.storage import digest, read_json, resolved, write_json

FILE_NAME = "threshold.json"
FORMAT_VERSION = 2
COLUMNS = ("confidence", "calibrated")


@dataclass(frozen=True)
class SavedThreshold:
    """With `probability`, at most `max_error` of the replies whose `column` reaches `threshold` are wrong.

    That holds for the ratings of the rater that `rated_by` names. A file of version 1 names none.
    """

    threshold: float
    column: str
    max_error: float
    probability: float
    coverage: float
    questions: int
    rated_by: str | None = None

    def check_is_for(self, folder: Path, have_weights_changed: bool = False) -> None:
        """Refuse a threshold that was chosen on other ratings than the model in that folder now gives."""
        if have_weights_changed or self.rated_by not in (None, rater_name(folder)):
            raise ConfTunerError(
                f"The weights or the calibration in {folder} have changed since its threshold was chosen, so that "
                "promises nothing. Run `conftuner calibrate` and choose another, or give one with --threshold."
            )


def score_in(file: str, records: Sequence[Record], column_read: str) -> str:
    """Which of `COLUMNS` a file's records were scored by, given the name of the column that their numbers came from.

    A run's records hold every method's score under `confidence`. Any other score than the two is refused.
    """
    if any(record.get("field") or isinstance(record.get("sentence"), list) for record in records):
        raise ConfTunerError(
            f"{file} rates fields or sentences, and a saved threshold applies to whole replies. Give their file."
        )
    methods = {str(record.get("scored_by")) for record in records if record.get("scored_by")}
    if not methods and "_records" in resolved(file).parts:  # a stored run may say so only in the file's name
        methods = {resolved(file).stem}
    elif not methods and all("logprob" in r and not {"calibrated", "cue_added", "abstained"} & set(r) for r in records):
        methods = {"a method that it doesn't name"}
    if column_read == "confidence" and methods == {"calibrated"}:
        return "calibrated"
    if others := methods - {"tuned", "tuned_cued"}:
        raise ConfTunerError(
            f"{file} holds the scores of {min(others)}, which the model doesn't give when it is used. Save a threshold "
            "from the run's tuned.jsonl or calibrated.jsonl, or from the output of `conftuner predict`."
        )
    if column_read not in COLUMNS:
        raise ConfTunerError(
            f"The threshold is on the column {column_read!r}, and a model gives only {' and '.join(COLUMNS)}. If it "
            "holds one of those under another name, say which with --column."
        )
    return column_read


def save_threshold(folder: str, saved: SavedThreshold) -> None:
    """Store the threshold with the model in that folder, in place of any earlier one."""
    if not Path(folder).is_dir():
        raise ConfTunerError(f"{folder} is not a folder. Give the output_dir of a run.")
    read_metadata(folder)
    path, run = Path(folder) / FILE_NAME, RunFolder(folder)
    manifest = run.read()
    if saved.column == "calibrated" and not read_calibration(folder):
        raise ConfTunerError(f"{folder} gives no `calibrated`, so these ratings are not its own.")
    earlier = read_json(path) if path.exists() else None
    if earlier is not None and not (
        isinstance(earlier, dict) and {*earlier, "rated_by"} == {"format_version", *asdict(saved)}
    ):
        raise ConfTunerError(f"{path} exists, and is not as `conftuner threshold` left it. Move it, or delete it.")
    write_json(path, {"format_version": FORMAT_VERSION} | asdict(saved) | {"rated_by": rater_name(Path(folder))})
    if manifest and "files" in manifest:  # it goes when the adapter is replaced
        run.record(files=manifest["files"] | {FILE_NAME: digest(path)})


def read_threshold(name: str) -> SavedThreshold | None:
    """The threshold stored with the model in a folder or on the Hub, if it has one."""
    saved = read_optional(name, FILE_NAME, FORMAT_VERSION)
    return SavedThreshold(**{key: value for key, value in saved.items() if key != "format_version"}) if saved else None
