"""`calibration.json`: how to compute `calibrated` for an adapter, and what its training data looked like."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from conftuner_trl.artifacts.metadata import read_optional
from conftuner_trl.metrics.calibrator import FEATURES, Calibrator, features
from conftuner_trl.metrics.sentence_calibrator import (
    FIRST_GUESS,
    ROUNDS,
    all_right,
    expected_labels,
    fit_on_score,
    log_odds,
)
from conftuner_trl.metrics.wording import buckets_of, fit_wording, wording_scores
from conftuner_trl.metrics.words import OVERLAP_FEATURES, overlap_features
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.prompting.rows import LabelledRow, row_groups
from conftuner_trl.storage import write_json

FILE_NAME = "calibration.json"
# Only a file with `wording` needs the latest version, so that others open in a release that knows no later one.
FORMAT_VERSION, _WITHOUT_WORDING = 4, 3
# A file is unlike the training data if a trait's mean has moved by this many of its standard deviations there, beyond
# three standard errors. The floor is for a trait that never varied.
_DRIFT, _LEAST_DEVIATION = 0.8, 0.05
# One row is out of range if a trait is this many standard deviations from its mean, with a floor of its own.
_FAR, _LEAST_RANGE_DEVIATION = 4, 0.25


def slot_features(row: LabelledRow, means: Sequence[float], logprobs: Sequence[float] | None) -> list[list[float]]:
    """The calibrator's inputs for the whole reply and then for each field, from each one's mean level."""
    spans = [slice(None), *(slice(field.start, field.stop) for field in row.parts)]
    reply, asked = row.answer_ids[:-1], set(row.prompt_ids)
    return [
        features(mean, None if logprobs is None else logprobs[span], asked.issuperset(reply[span]))
        for mean, span in zip(means, spans, strict=True)
    ]


def profile(row: LabelledRow, logprobs: Sequence[float]) -> list[float]:
    """A few numbers that describe a row and give none of its text away."""
    return [float(np.log(len(row.prompt_ids))), float(np.log(len(row.answer_ids))), features(0.5, logprobs)[2]]


@dataclass(frozen=True)
class SavedCalibration:
    """The calibrators for whole replies and for fields, and the mean and deviation of the training rows' `profile`.

    `weights` has the digests of the weights that it was fitted for, as `ModelSource.digests` gives them.
    `least_ending` is the lowest log-probability that the model gave to a right reply's ending where it did.
    """

    reply: Calibrator
    field: Calibrator | None
    profile_mean: list[float]
    profile_deviation: list[float]
    weights: dict[str, str] | None = None
    least_ending: float | None = None

    # The calibrators' inputs, and what `profile` measures of each row.
    inputs: ClassVar[tuple[str, ...]] = FEATURES
    traits: ClassVar[tuple[str, ...]] = ("the prompts' length", "the replies' length", "the replies' log-probability")

    @classmethod
    def of(cls, reply: Calibrator, field: Calibrator | None, profiles: Sequence[Sequence[float]]) -> "SavedCalibration":
        """The calibration that was fitted on rows with those profiles."""
        return cls(reply, field, np.mean(profiles, 0).tolist(), np.std(profiles, 0).tolist())

    def estimate(self, inputs: list[list[float]]) -> list[float | None]:
        """`calibrated` for the whole reply and then for each field, from their `slot_features`."""
        fields = self.field(inputs[1:]).tolist() if self.field else [None] * len(inputs[1:])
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

    def drift(self, profiles: Sequence[Sequence[float]]) -> list[str]:
        """The traits in which rows with those profiles clearly differ from the training data."""
        if not profiles:
            return []
        moved = np.abs(np.mean(profiles, 0) - self.profile_mean) / np.maximum(self.profile_deviation, _LEAST_DEVIATION)
        return [trait for trait, gap in zip(self.traits, moved, strict=True) if gap > _DRIFT + 3 / len(profiles) ** 0.5]


@dataclass(frozen=True)
class SentenceCalibration(SavedCalibration):
    """A verifier's. `field` is for each sentence, and `reply` for the product of the sentences' estimates.

    Where a reply's words tell something, `wording` has a weight for each hashed bucket of them. Their score is then
    one more input to `reply`.
    """

    wording: list[float] | None = None

    inputs: ClassVar[tuple[str, ...]] = ("level", *OVERLAP_FEATURES)
    traits: ClassVar[tuple[str, ...]] = (*SavedCalibration.traits[:2], "the replies' share of new words")

    @classmethod
    def fit(cls, rows: Sequence[LabelledRow], inputs: Sequence[list[list[float]]]) -> "SentenceCalibration":
        """From labelled rows and their `sentence_features`."""
        reply_of = np.repeat(np.arange(len(rows)), [len(row.parts) for row in rows])
        correct = np.array([row.labels()[0] for row in rows])
        labels = np.concatenate([row.labels()[1:] for row in rows])
        x, chances = np.array([line for lines in inputs for line in lines[1:]]), np.full(len(labels), FIRST_GUESS)
        for _ in range(ROUNDS):
            sentence = fit_on_score(x, expected_labels(labels, chances, reply_of, correct))
            chances = sentence(x)
        wholes = np.array([lines[0][: len(cls.inputs)] for lines in inputs])
        wholes[:, 0] = log_odds(all_right(chances, reply_of, len(rows)))
        wording = fit_wording([lines[0][len(cls.inputs) :] for lines in inputs], correct, np.array(row_groups(rows)))
        reply = fit_on_score(np.column_stack([wholes, wording[1]]), correct) if wording else None
        if not reply or reply.weights[-1] <= 0:  # the words add nothing to the rest
            reply, wording = fit_on_score(wholes, correct), None
        profiles = np.array([word_profile(row, lines) for row, lines in zip(rows, inputs, strict=True)])
        traits = profiles.mean(0).tolist(), profiles.std(0).tolist()
        return cls(reply, sentence, *traits, wording=wording[0] if wording else None)

    def estimate(self, inputs: list[list[float]]) -> list[float | None]:
        """`calibrated` for the whole reply and then for each sentence, from their `sentence_features`."""
        assert self.field
        sentences, overlap = self.field(inputs[1:]).tolist(), inputs[0][1 : len(self.inputs)]
        wording = wording_scores([inputs[0][len(self.inputs) :]], self.wording) if self.wording else ()
        whole = float(self.reply([[float(log_odds([math.prod(sentences)])[0]), *overlap, *wording]])[0])
        return [round(value, 6) for value in (min([whole, *sentences]), *sentences)]


def sentence_features(row: LabelledRow, means: Sequence[float], encoder: ChatEncoder) -> list[list[float]]:
    """A verifier's inputs for the whole reply and then for each sentence, from each one's mean level.

    The reply's are followed by the buckets of its words.
    """
    spans = [row.answer_ids, *(row.answer_ids[part.start : part.stop] for part in row.parts)]
    source, *texts = (encoder.decode(tokens).removeprefix(encoder.opening) for tokens in (row.prompt_ids, *spans))
    overlaps = overlap_features(source, texts)
    overlaps[0] += buckets_of(texts[0])
    return [[level, *overlap] for level, overlap in zip(log_odds(list(means)).tolist(), overlaps, strict=True)]


def word_profile(row: LabelledRow, inputs: list[list[float]]) -> list[float]:
    """`profile` for a verifier, from the row's `sentence_features`."""
    return [*profile(row, ())[:2], inputs[0][SentenceCalibration.inputs.index("share of new words")]]


def write_calibration(folder: str | Path, calibration: SavedCalibration) -> None:
    """Write the file into an adapter's folder."""
    calibrators = {"reply": calibration.reply.to_dict(), "field": calibration.field and calibration.field.to_dict()}
    version = FORMAT_VERSION if getattr(calibration, "wording", None) else _WITHOUT_WORDING
    saved = {"format_version": version, "features": calibration.inputs} | vars(calibration) | calibrators
    write_json(Path(folder) / FILE_NAME, saved)


def read_calibration(name: str) -> SavedCalibration | None:
    """That of the adapter in a folder or on the Hub. None for a baseline's, or one from before there was any."""
    if not (saved := read_optional(name, FILE_NAME, FORMAT_VERSION)):
        return None
    kind = SentenceCalibration if tuple(saved["features"]) == SentenceCalibration.inputs else SavedCalibration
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
        **({"wording": saved["wording"]} if "wording" in saved else {}),
    )
