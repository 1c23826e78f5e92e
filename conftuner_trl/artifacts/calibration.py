"""`calibration.json`: how to compute `calibrated` for an adapter, and what its training data looked like."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from conftuner_trl.artifacts.metadata import read_optional
from conftuner_trl.calibration.calibrator import FEATURES, Calibrator
from conftuner_trl.calibration.replies import ReplyCalibration
from conftuner_trl.calibration.sentences import SentenceCalibration
from conftuner_trl.storage import write_json

logger = logging.getLogger(__name__)
FILE_NAME = "calibration.json"
FORMAT_VERSION = 6


def write_calibration(folder: str | Path, calibration: ReplyCalibration) -> None:
    """Write the file into an adapter's folder."""
    saved = {"format_version": FORMAT_VERSION, "features": FEATURES} | asdict(calibration)
    saved["field"] = saved.pop("part")  # the file's name for it, even where the parts are sentences
    write_json(Path(folder) / FILE_NAME, saved)


def calibration_for(name: str, weights: dict[str, str]) -> ReplyCalibration | None:
    """The calibration to rate with: that of the model called `name`, unless it was fitted for other weights.

    Args:
        name: a folder or a Hub id.
        weights: the digests of the weights that will be loaded, as `ModelSource.digests` gives them.
    """
    calibration = read_calibration(name)
    if calibration and (changed := calibration.other_weights(weights)):
        logger.warning(
            f"Warning: the weights of the {' and the '.join(changed)} have changed since {name} was calibrated, so it "
            "gives no `calibrated`. Run `conftuner calibrate`."
        )
        return None
    return calibration


def read_calibration(name: str) -> ReplyCalibration | None:
    """What is stored with the adapter in a folder or on the Hub. To rate with it, use `calibration_for`.

    None for a baseline's adapter, or one from before there was any calibration.
    """
    if not (saved := read_optional(name, FILE_NAME, FORMAT_VERSION)):
        return None
    is_verifier = saved["features"][1] not in FEATURES
    unused = [0.0] * (0 if is_verifier else len(FEATURES) - len(saved["features"]))  # version 1 lacks `copied`
    if "conflict_weights" in saved:  # version 5 lacks the last two signs
        saved["sign_weights"] = [*saved["conflict_weights"], 0.0, 0.0]
    kind: Any = SentenceCalibration if is_verifier else ReplyCalibration
    own_keys = ("features", "wording", "sign_weights", "norm", "is_checked") if is_verifier else ()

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
        **{key: saved[key] for key in own_keys if key in saved},
    )
