"""Refit `calibrated` on new labels, without training."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from conftuner_trl.artifacts.calibration import write_calibration
from conftuner_trl.artifacts.card import write_card
from conftuner_trl.artifacts.checks import write_checks
from conftuner_trl.artifacts.metadata import FILE_NAME
from conftuner_trl.artifacts.provenance import write_fitted_rows
from conftuner_trl.artifacts.reference import write_reference
from conftuner_trl.artifacts.upload import MODEL_FILES, model_folder
from conftuner_trl.calibration.calibrator import Calibrator, out_of_fold
from conftuner_trl.calibration.replies import ReplyCalibration
from conftuner_trl.calibration.sentences import SentenceCalibration
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.experiment import rivals
from conftuner_trl.experiment.rater import SlotInputs
from conftuner_trl.grading import Grader
from conftuner_trl.groups import group_numbers, with_groups
from conftuner_trl.metrics.diagnosis import check_labels_differ
from conftuner_trl.metrics.drift import Traffic
from conftuner_trl.metrics.scores import Array, Metrics, calibration_metrics
from conftuner_trl.models.answering import logprob_summary
from conftuner_trl.outputs import new_folder
from conftuner_trl.records import Record, updated
from conftuner_trl.storage import read_json, write_json
from conftuner_trl.workflows.ask import ConfidentModel
from conftuner_trl.workflows.upstream_checks import check_setup

_FOLDS, _FEWEST_QUESTIONS = 10, 20
Pairs = list[tuple[Record, SlotInputs]]


def calibrate(model: ConfidentModel, records: Sequence[Record], grader: Grader, output: Path) -> dict[str, Metrics]:
    """Write a copy of the model with a new calibration to `output`.

    Returns the metrics on these records of the stated confidence, and of `calibrated` before and, out of fold, after.
    A stored threshold is left behind, since its guarantee was for other ratings. With an upstream, the copy
    expects that engine's ratings from then on.
    """
    with new_folder(output) as folder:
        checks = []
        if model.served:  # its ratings may differ from the stored ones, which is what is being made up for
            checks = model.checks(served := model.served.repeatable())
            check_setup(served, model.rater, checks)
        pairs: Pairs = []
        for chunk, inputs in model.answer_and_read(with_groups(records), "Rating", is_refit=True):
            graded = model.grade(model.rater.apply(chunk, inputs), grader)
            pairs += [
                (graded[i], slots)
                for i, slots in inputs.items()
                if graded[i]["correct"] is not None and not slots.is_void
            ]
        rated = [updated(record, logprob_summary(slots.logprobs or [])) for record, slots in pairs]
        groups = np.array(group_numbers(rated))
        if len(set(groups)) < _FEWEST_QUESTIONS:
            raise ConfTunerError(f"Only {len(set(groups))} questions or chats have a graded reply. Give about 100.")
        check_labels_differ(rated)

        correct, folds = np.array([record["correct"] for record in rated], dtype=float), groups % _FOLDS
        calibration, after = (_fit_sentences if model.spec.is_verifier else _fit_replies)(model, pairs, correct, folds)
        _copy_model(model.name, folder)
        write_fitted_rows(folder, model_folder(model.name), rated)
        write_reference(folder, Traffic.of([r | {"calibrated": new} for r, new in zip(rated, after, strict=True)]))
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
    if any(slots.logprobs is None for _, slots in pairs):
        del estimates["logprob"]
    return {name: calibration_metrics(values, correct) for name, values in estimates.items()}


def _fit_replies(
    model: ConfidentModel, pairs: Pairs, correct: Array, folds: Array
) -> tuple[ReplyCalibration, list[Any]]:
    """The new calibration, and each reply's estimate out of fold."""
    features, profiles = np.array([slots.features[0] for _, slots in pairs]), [s.profile for _, s in pairs if s.profile]
    if len(profiles) < len(pairs) / 2:
        raise ConfTunerError(
            "An upstream tells the log-probabilities only of replies that it writes. Give rows with references and "
            "no reply, or label a file from `conftuner serve --log` with this model, which keeps them."
        )
    calibration = ReplyCalibration.of(Calibrator.fit(features, correct), _fit_fields(model, pairs), profiles)
    calibration = replace(calibration, least_ending=getattr(model.rater.calibration, "least_ending", None))
    return calibration, out_of_fold(features, correct, folds).tolist()


def _fit_sentences(
    model: ConfidentModel, pairs: Pairs, correct: Array, folds: Array
) -> tuple[ReplyCalibration, list[Any]]:
    """The same for a verifier."""
    # A grader may have given a grade since the rows were encoded.
    rows, inputs = [model.rater.encode(record) for record, _ in pairs], [slots.features for _, slots in pairs]

    def fit(chosen: Array) -> ReplyCalibration:
        return SentenceCalibration.fit(list(compress(rows, chosen)), list(compress(inputs, chosen)))

    without = {fold: fit(folds != fold) for fold in np.unique(folds)}
    return fit(folds >= 0), [without[fold].estimate(lines)[0] for fold, lines in zip(folds, inputs, strict=True)]


def _fit_fields(model: ConfidentModel, pairs: Pairs) -> Calibrator | None:
    """From the graded fields if there are enough, or else the model's own."""
    graded = [
        [label, *features]
        for record, slots in pairs
        for field, features in zip(slots.row.parts, slots.features[1:], strict=True)
        if (label := record["fields"][field.name].get("correct")) is not None
    ]
    if len(graded) < _FEWEST_QUESTIONS:
        return model.rater.calibration.part if model.rater.calibration else None
    table = np.array(graded, dtype=float)
    return Calibrator.fit(table[:, 1:], table[:, 0])


def _copy_model(name: str, target: Path) -> None:
    source = model_folder(name)
    for path in {path for pattern in MODEL_FILES for path in source.glob(pattern)}:
        if path.name != "threshold.json":
            shutil.copyfile(path, target / path.name)
    # The results were measured with the calibration that is being replaced.
    write_json(
        target / FILE_NAME, {key: value for key, value in read_json(source / FILE_NAME).items() if key != "results"}
    )
