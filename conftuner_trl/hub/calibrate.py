"""Refit `calibrated` on new labels, without training."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from conftuner_trl.adapters.rater import Pairs
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.evaluation import rivals
from conftuner_trl.evaluation.diagnosis import check_labels_differ
from conftuner_trl.evaluation.drift import Traffic
from conftuner_trl.evaluation.scores import Metrics, calibration_metrics
from conftuner_trl.grading import Grader
from conftuner_trl.groups import group_numbers, with_groups
from conftuner_trl.hub.calibration_file import write_calibration
from conftuner_trl.hub.card import write_card
from conftuner_trl.hub.checks import write_checks
from conftuner_trl.hub.confident_model import ConfidentModel
from conftuner_trl.hub.drift_baseline import write_drift_baseline
from conftuner_trl.hub.fitted_rows import write_fitted_rows
from conftuner_trl.hub.metadata import FILE_NAME
from conftuner_trl.hub.model_files import MODEL_FILES, model_folder
from conftuner_trl.models.answering import logprob_summary
from conftuner_trl.outputs import new_folder
from conftuner_trl.records import Record, updated
from conftuner_trl.storage import read_json, write_json
from conftuner_trl.wings import find

_FOLDS, _FEWEST_QUESTIONS = 10, 20


def recalibrate(model: ConfidentModel, records: Sequence[Record], grader: Grader, output: Path) -> dict[str, Metrics]:
    """Write a copy of the model with a new calibration to `output`.

    Returns the metrics on these records of the stated confidence, and of `calibrated` before and, out of fold, after.
    A stored threshold is left behind, since its guarantee was for other ratings. With an upstream, the copy
    expects that engine's ratings from then on.
    """
    with new_folder(output) as folder:
        # An upstream's ratings may differ from the stored ones, which is what is being made up for.
        checks = find("traffic.serving.upstream_checks:own_checks")(model) if model.served else []
        pairs: Pairs = []
        for chunk, inputs in model.answer_and_read(with_groups(records), "Rating", is_refit=True):
            graded = model.grade(model.rater.apply(chunk, inputs), grader)
            pairs += [
                (graded[i], read) for i, read in inputs.items() if graded[i]["correct"] is not None and not read.is_void
            ]
        rated = [updated(record, logprob_summary(read.logprobs or [])) for record, read in pairs]
        groups = np.array(group_numbers(rated))
        if len(set(groups)) < _FEWEST_QUESTIONS:
            raise ConfTunerError(f"Only {len(set(groups))} questions or chats have a graded reply. Give about 100.")
        check_labels_differ(rated)

        correct, folds = np.array([record["correct"] for record in rated], dtype=float), groups % _FOLDS
        calibration, after = model.rater.refit(pairs, correct, folds)
        _copy_model(model.name, folder)
        write_fitted_rows(folder, model_folder(model.name), rated)
        write_drift_baseline(folder, Traffic.of([r | {"calibrated": new} for r, new in zip(rated, after, strict=True)]))
        if checks:
            write_checks(folder, checks)
        write_calibration(folder, replace(calibration, weights=model.weights))
        write_card(folder, folder, str(output))

    estimates = {
        "stated": [record["confidence"] for record in rated],
        "logprob": [record["confidence"] for record in rivals.logprob(rated, rated)],
        "calibrated, before": [record.get("calibrated") for record in rated],
        "calibrated, after": after,
    }
    if any(read.logprobs is None for _, read in pairs):
        del estimates["logprob"]
    return {name: calibration_metrics(values, correct) for name, values in estimates.items()}


def _copy_model(name: str, target: Path) -> None:
    source = model_folder(name)
    for path in {path for pattern in MODEL_FILES for path in source.glob(pattern)}:
        if path.name != "threshold.json":
            shutil.copyfile(path, target / path.name)
    # The results were measured with the calibration that is being replaced.
    write_json(
        target / FILE_NAME, {key: value for key, value in read_json(source / FILE_NAME).items() if key != "results"}
    )
