"""Fit `calibrated` at the end of training, from the teacher's out-of-fold scores and the tuned model's levels."""

import random
from bisect import bisect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from conftuner_trl.artifacts.calibration import (
    SavedCalibration,
    SentenceCalibration,
    profile,
    sentence_features,
    slot_features,
)
from conftuner_trl.metrics.calibrator import Calibrator
from conftuner_trl.metrics.sentence_calibrator import log_odds
from conftuner_trl.models.rating import Levels
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.prompting.rows import LabelledRow
from conftuner_trl.trainer.targets import RowTargets

# The tuned model's levels give only a slope and an offset, so this many rows or sentences are enough.
_ROWS_READ, _SENTENCES_READ = 256, 512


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
        odds = log_odds(found.probe)
        lines += [[slot > 0, label, odds[slot], *inputs[slot]] for slot, label in enumerate(row.labels())]
    table = np.array(lines)
    table = table[~np.isnan(table[:, 1])]

    def fit(part: np.ndarray) -> Calibrator:
        return Calibrator.fit_on_training_rows(part[:, 3:], part[:, 2], part[:, 1])

    wholes, fields = table[table[:, 0] == 0], table[table[:, 0] == 1]
    profiles = [profile(row, found.written.tolist()) for row, found in zip(rows, targets, strict=True)]
    fitted = SavedCalibration.of(fit(wholes), None if np.isnan(fields[:, 3]).all() else fit(fields), profiles)
    return replace(fitted, least_ending=min((found.ending for row, found in labelled if row.correct), default=None))


def fit_sentence_calibration(
    rows: Sequence[LabelledRow],
    targets: Sequence[RowTargets],
    rate: Callable[[Sequence[LabelledRow]], Iterable[tuple[int, Levels]]],
    encoder: ChatEncoder,
) -> SavedCalibration:
    """The same for a verifier.

    The tuned model has seen the labels, so they are fitted with the probe's out-of-fold scores in its levels' place.
    The levels then take that place to the extent that they have learned to follow the teacher.
    """
    labelled = [(row, found) for row, found in zip(rows, targets, strict=True) if row.correct is not None and row.parts]
    inputs = [sentence_features(row, found.probe, encoder) for row, found in labelled]
    fitted = SentenceCalibration.fit([row for row, _ in labelled], inputs)
    random.Random(0).shuffle(labelled)
    read = labelled[: 1 + bisect(list(accumulate(len(row.parts) for row, _ in labelled)), _SENTENCES_READ)]
    levels = dict(rate([row for row, _ in read]))
    stated = log_odds([mean for i in range(len(read)) for mean in levels[i]["mean"][1:]])
    taught = log_odds([estimate for _, found in read for estimate in found.probabilities[1:]])
    assert fitted.field
    return replace(fitted, field=fitted.field.on_levels(stated, taught))
