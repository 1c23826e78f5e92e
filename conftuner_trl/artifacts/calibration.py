"""`calibration.json`: how to compute `calibrated` for an adapter, and what its training data looked like."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from conftuner_trl.artifacts.metadata import read_optional
from conftuner_trl.calibration.calibrator import Calibrator
from conftuner_trl.calibration.replies import ReplyCalibration
from conftuner_trl.calibration.sentences import SentenceCalibration
from conftuner_trl.storage import write_json

FILE_NAME = "calibration.json"
FORMAT_VERSION = 5


def write_calibration(folder: str | Path, calibration: ReplyCalibration) -> None:
    """Write the file into an adapter's folder."""
    saved = {"format_version": FORMAT_VERSION, "features": calibration.inputs} | asdict(calibration)
    saved["field"] = saved.pop("part")  # the file's name for it, even where the parts are sentences
    write_json(Path(folder) / FILE_NAME, saved)


def read_calibration(name: str) -> ReplyCalibration | None:
    """That of the adapter in a folder or on the Hub. None for a baseline's, or one from before there was any."""
    if not (saved := read_optional(name, FILE_NAME, FORMAT_VERSION)):
        return None
    kind: Any = SentenceCalibration if tuple(saved["features"]) == SentenceCalibration.inputs else ReplyCalibration
    unused = [0.0] * (len(kind.inputs) - len(saved["features"]))  # version 1 has no weight for `copied`

    def calibrator(stored: dict[str, list[float]]) -> Calibrator:
        return Calibrator(
            [*stored["weights"], *unused], stored["without_logprobs"], stored.get("lowest"), stored.get("highest")
        )

    field = calibrator(saved["field"]) if saved["field"] else None
    return kind(
        calibrator(saved["reply"]),
        field,
        saved["profile_mean"],
        saved["profile_deviation"],
        saved.get("weights"),
        saved.get("least_ending"),
        **{key: saved[key] for key in ("wording", "conflict_weights", "norm", "is_checked") if key in saved},
    )
