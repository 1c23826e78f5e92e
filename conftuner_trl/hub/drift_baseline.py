"""`reference.json`: what the ratings and the rows looked like when a rater was measured, for `monitor` to compare."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.evaluation.drift import Traffic
from conftuner_trl.migrations import is_baseline_partial
from conftuner_trl.storage import read_json, read_own_records, write_json

FILE_NAME = "reference.json"
FORMAT_VERSION = 2


def write_drift_baseline(folder: Path, baseline: Traffic) -> None:
    """Write the file into a model's folder. The ratings in it must be of rows that the model was not trained on."""
    write_json(folder / FILE_NAME, {"format_version": FORMAT_VERSION} | asdict(baseline))


def read_drift_baseline(folder: Path) -> Traffic:
    """The drift baseline in a model's folder. Without a whole one, that of the run's own test rows."""
    saved: Any = read_json(folder / FILE_NAME) if (folder / FILE_NAME).exists() else {"format_version": 0, "traits": {}}
    if saved["format_version"] > FORMAT_VERSION:
        raise ConfTunerError(f"{folder} was written by a newer conftuner-trl. Upgrade to open it.")
    tested = sorted(folder.glob("_records/**/tuned.jsonl")) if is_baseline_partial(saved) else []
    del saved["format_version"]
    return Traffic.of([row for path in tested for row in read_own_records(path)]) if tested else Traffic(**saved)
