"""`calibrated` for a model that rates whole replies, and the fields of JSON ones."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from conftuner_trl.evaluation.calibrator import Calibrator, features
from conftuner_trl.evaluation.logistic import log_odds
from conftuner_trl.prompting.levels import Levels
from conftuner_trl.rows.row import LabelledRow
from conftuner_trl.rows.targets import RowTargets

# Gives the index and the tuned model's levels for each of some rows.
Rate = Callable[[Sequence[LabelledRow]], Iterable[tuple[int, Levels]]]
# The tuned model's levels give only a slope and an offset, so this many rows are enough.
_ROWS_READ = 256
# A row is out of range if a trait is this many standard deviations from its mean, with a floor on the deviation.
_FAR, _LEAST_RANGE_DEVIATION = 4, 0.25


def calibrator_inputs(row: LabelledRow, means: Sequence[float], logprobs: Sequence[float] | None) -> list[list[float]]:
    """The calibrator's inputs for the whole reply and then for each field, from each one's mean level."""
    spans = [slice(None), *(slice(field.start, field.stop) for field in row.parts)]
    reply, asked = row.answer_ids[:-1], set(row.prompt_ids)
    return [
        features(mean, None if logprobs is None else logprobs[span], asked.issuperset(reply[span]))
        for mean, span in zip(means, spans, strict=True)
    ]


def profile(row: LabelledRow, logprobs: Sequence[float]) -> list[float]:
    """Traits that describe a row without its text: its prompt's and reply's log-lengths, and mean log-probability."""
    return [float(np.log(len(row.prompt_ids))), float(np.log(len(row.answer_ids))), features(0.5, logprobs)[2]]


@dataclass(frozen=True)
class ReplyCalibration:
    """The calibrators for whole replies and for fields, and the mean and deviation of the training rows' `profile`.

    `weights` has the digests of the weights that it was fitted for, as `ModelSource.digests` gives them.
    `least_ending` is the lowest log-probability that the model gave to a right reply's ending where it did.
    """

    reply: Calibrator
    part: Calibrator | None
    profile_mean: list[float]
    profile_deviation: list[float]
    weights: dict[str, str] | None = None
    least_ending: float | None = None

    @property
    def uses_level(self) -> bool:
        """Whether the model's own confidence adds anything to the log-probabilities."""
        return self.reply.uses_level

    @classmethod
    def of(cls, reply: Calibrator, part: Calibrator | None, profiles: Sequence[Sequence[float]]) -> Self:
        """The calibration that was fitted on rows with those profiles."""
        return cls(reply, part, np.mean(profiles, 0).tolist(), np.std(profiles, 0).tolist())

    def estimate(self, inputs: list[list[float]], text: str = "", is_far: bool = False) -> list[float | None]:
        """`calibrated` for the reply and each field, from their `calibrator_inputs`. `is_far` is for out of range."""
        fields = self.part(inputs[1:]).tolist() if self.part else [None] * len(inputs[1:])
        return [value and round(value, 6) for value in (float(self.reply(inputs[:1])[0]), *fields)]

    def is_short(self, row: LabelledRow) -> bool:
        """Whether the reply is shorter than the training rows' usually were."""
        return np.log(len(row.answer_ids)) < self.profile_mean[1] - 1e-6

    def is_out_of_range(self, profile: Sequence[float]) -> bool:
        """Whether one row with that profile is far from any that this was fitted on."""
        spread = np.maximum(self.profile_deviation, _LEAST_RANGE_DEVIATION)
        return bool((np.abs(np.array(profile) - self.profile_mean) > _FAR * spread).any())

    def other_weights(self, digests: dict[str, str]) -> list[str]:
        """Which of a model's parts are not those that this was fitted for."""
        return [part for part, digest in digests.items() if (self.weights or {}).get(part, digest) != digest]


def fit_reply_calibration(rows: Sequence[LabelledRow], targets: Sequence[RowTargets], rate: Rate) -> ReplyCalibration:
    """Fit `calibrated` after training, from the teacher's out-of-fold scores and the tuned model's levels."""
    labelled = [(row, found) for row, found in zip(rows, targets, strict=True) if row.origin.is_evidence]
    random.Random(0).shuffle(labelled)
    levels = dict(rate([row for row, _ in labelled[:_ROWS_READ]]))
    # One line for each confidence: whether it is a field's, its label, the probe's log-odds, the calibrator's inputs.
    lines = []
    for i, (row, found) in enumerate(labelled):
        means = levels[i]["mean"] if i in levels else [np.nan] * len(row.labels())
        inputs = calibrator_inputs(row, means, found.written.tolist())
        odds = log_odds(found.probe)
        lines += [[slot > 0, label, odds[slot], *inputs[slot]] for slot, label in enumerate(row.labels())]
    table = np.array(lines)
    table = table[~np.isnan(table[:, 1])]

    def fit(part: np.ndarray) -> Calibrator:
        return Calibrator.fit_on_training_rows(part[:, 3:], part[:, 2], part[:, 1])

    wholes, fields = table[table[:, 0] == 0], table[table[:, 0] == 1]
    profiles = [
        profile(row, found.written.tolist()) for row, found in zip(rows, targets, strict=True) if row.origin.is_real
    ]
    fitted = ReplyCalibration.of(fit(wholes), None if np.isnan(fields[:, 3]).all() else fit(fields), profiles)
    return replace(fitted, least_ending=min((found.ending for row, found in labelled if row.correct), default=None))
