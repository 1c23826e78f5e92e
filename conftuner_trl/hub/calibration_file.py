"""`calibration.json`: how to compute `calibrated` for an adapter, and what its training data looked like."""

import logging
from dataclasses import asdict, fields
from pathlib import Path

from conftuner_trl.evaluation.calibration import ReplyCalibration
from conftuner_trl.evaluation.calibrator import FEATURES, Calibrator
from conftuner_trl.hub.metadata import read_optional
from conftuner_trl.migrations import upgraded_calibration
from conftuner_trl.storage import write_json
from conftuner_trl.wings import find

logger = logging.getLogger(__name__)
FILE_NAME = "calibration.json"
FORMAT_VERSION = 7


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
    saved = upgraded_calibration(saved)
    is_of_replies = saved["features"][1] in FEATURES
    variant = ReplyCalibration if is_of_replies else find("traffic.verifier.calibration:SentenceCalibration")
    saved |= {"reply": Calibrator(**saved["reply"]), "part": saved["field"] and Calibrator(**saved["field"])}
    return variant(**{key.name: saved[key.name] for key in fields(variant) if key.name in saved})
