"""Fit `calibrated` at the end of training, from the teacher's out-of-fold scores and the tuned model's levels."""

import random
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from scipy.special import logit

from conftuner_trl.artifacts.calibration import SavedCalibration, profile, slot_features
from conftuner_trl.metrics.calibrator import Calibrator
from conftuner_trl.models.rating import Levels
from conftuner_trl.prompting.rows import LabelledRow
from conftuner_trl.trainer.targets import RowTargets

# The tuned model's levels give only a slope and an offset, so this many rows of them are enough.
_ROWS_READ = 256
_EDGE = 1e-4


def fit_calibration(
    rows: Sequence[LabelledRow],
    targets: Sequence[RowTargets],
    rate: Callable[[Sequence[LabelledRow]], Iterable[tuple[int, Levels]]],
) -> SavedCalibration:
    """`rate` gives the index and the tuned model's levels for each of some rows."""
    labelled = [(row, found) for row, found in zip(rows, targets, strict=True) if row.correct is not None]
    random.Random(0).shuffle(labelled)
    levels = dict(rate([row for row, _ in labelled[:_ROWS_READ]]))
    # One line for each slot: whether it is a field, its label, the probe's log-odds, then the calibrator's inputs.
    lines = []
    for i, (row, found) in enumerate(labelled):
        means = levels[i]["mean"] if i in levels else [np.nan] * len(row.labels())
        inputs = slot_features(row, means, found.written.tolist())
        odds = logit(np.clip(found.probe, _EDGE, 1 - _EDGE))
        lines += [[slot > 0, label, odds[slot], *inputs[slot]] for slot, label in enumerate(row.labels())]
    table = np.array(lines)
    table = table[~np.isnan(table[:, 1])]

    def fit(part: np.ndarray) -> Calibrator:
        return Calibrator.fit_on_training_rows(part[:, 3:], part[:, 2], part[:, 1])

    wholes, fields = table[table[:, 0] == 0], table[table[:, 0] == 1]
    profiles = [profile(row, found.written.tolist()) for row, found in zip(rows, targets, strict=True)]
    return SavedCalibration.of(fit(wholes), None if np.isnan(fields[:, 3]).all() else fit(fields), profiles)
