"""The Rater: from a conversation and its reply to a rating. Runs, `predict`, the cascade and the server all use it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from conftuner_trl.adapters.spec import Spec
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.evaluation import rivals
from conftuner_trl.evaluation.calibration import ReplyCalibration, calibrator_inputs, profile
from conftuner_trl.evaluation.calibrator import Calibrator, out_of_fold
from conftuner_trl.evaluation.scores import Array
from conftuner_trl.models.answering import logprob_summary, state_confidence
from conftuner_trl.models.local import LocalModel
from conftuner_trl.models.rating import BaseLevels
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.prompting.levels import Levels, LevelTree
from conftuner_trl.prompting.replies import has_ended, is_data, without_stated_confidence
from conftuner_trl.prompting.thoughts import after_thinking
from conftuner_trl.records import FieldRating, Record, has_reply, updated
from conftuner_trl.rows.row import LabelledRow

# Log-probabilities of a reply's end: one that is known to be cut off, and the most at which one is taken to be.
_CUT_OFF, _UNLIKELY_ENDING = -20.0, -5.0
_FEWEST_FIELDS = 20


class RatingModel(Protocol):
    """A model whose distribution over the levels can be read: `LocalModel`, or `ServedModel` on an engine."""

    encoder: ChatEncoder

    def base_levels(self, rows: Sequence[LabelledRow], levels: LevelTree, desc: str | None = None) -> list[BaseLevels]:
        """Each row's confidence levels with any activated LoRA off, and the log-probabilities of its reply."""

    def tuned_levels(self, rows: Sequence[LabelledRow], levels: LevelTree, desc: str | None = None) -> list[Levels]:
        """Each row's confidence levels with the adapter on."""


@dataclass(frozen=True)
class RatingInputs:
    """One reply's tokens and log-probabilities, with the stated level and calibrator inputs of each confidence.

    A reply `is_void` if there is nothing in it to accept. Its `profile` is compared with the training replies' range.
    """

    row: LabelledRow
    stated: list[float]
    logprobs: list[float] | None
    features: list[list[float]]
    is_void: bool
    profile: list[float] | None
    text: str = ""


# Graded replies, each with what the calibrator reads of it.
Pairs = list[tuple[Record, RatingInputs]]


@dataclass
class Rater:
    """Rates the replies that were given under one spec. A record without a reply is left as it is.

    Attributes:
        model: the model, in this process or on an engine.
        spec: how the adapter was trained and is used.
        calibration: what gives `calibrated`, if the adapter has one.
        states_level: whether `confidence` is always the level that is read among the valid tokens. Otherwise, where
            the prompt asks for a confidence, a model in this process writes it freely into the reply.
    """

    model: RatingModel
    spec: Spec
    calibration: ReplyCalibration | None = None
    states_level: bool = False

    def __post_init__(self) -> None:
        self.states_level |= self.spec.prompt.from_application or not isinstance(self.model, LocalModel)

    @staticmethod
    def of(model: RatingModel, spec: Spec, calibration: ReplyCalibration | None = None) -> "Rater":
        """Build the `Rater`, or the subclass of it, that the spec's variant uses."""
        return (spec.rater or Rater)(model, spec, calibration)

    @cached_property
    def levels(self) -> LevelTree:
        """The tokens of the prompt's scale."""
        return self.spec.levels(self.model.encoder)

    def encode(self, record: Record) -> LabelledRow:
        """The tokens of a record that has a reply."""
        return self.spec.encode(record, self.levels)

    def rate(self, records: Sequence[Record], desc: str | None = None) -> list[Record]:
        """The records with `calibrated` and their parts' ratings, and with `confidence` if `states_level` is set."""
        return self.apply(records, self.inputs(records, desc) if self.states_level or self.calibration else {})

    def stated(self, records: Sequence[Record], are_own: Sequence[bool], desc: str | None = None) -> list[Record]:
        """The records, with a confidence written into each reply unless `states_level` is set.

        A confidence that a reply has already is kept only if the tuned model wrote it, as `are_own` says for each.
        Its small talk is rated too, and stays as it was written.
        """
        if self.states_level or not isinstance(self.model, LocalModel):
            return list(records)
        unstated = [
            r if own and self.spec.states_confidence and not is_data(r["response"] or "") else r | {"confidence": None}
            for r, own in zip(records, are_own, strict=True)
        ]
        stated = state_confidence(self.model, self.spec.prompt, unstated, desc)
        return [
            record | {"confidence": new["confidence"], "cue_added": True} if own and self.is_small_talk(record) else new
            for record, new, own in zip(records, stated, are_own, strict=True)
        ]

    def is_small_talk(self, record: Record) -> bool:
        """Whether the tuned model ended its own reply with no confidence line, having been taught when to."""
        unstated = has_reply(record) and self.spec.prompt.read(record["response"] or "").confidence is None
        return self.spec.knows_small_talk and unstated and has_ended(record) and not is_data(record["response"] or "")

    def untuned(self, records: Sequence[Record], desc: str | None = None) -> list[Record]:
        """The records with their replies' log-probabilities, and the untuned model's level if they state none."""
        rated, rows = list(records), self._rows(records)
        found = self.model.base_levels(list(rows.values()), self.levels, desc)
        for (i, row), levels in zip(rows.items(), found, strict=True):
            logprobs, stated = [round(value, 5) for value in levels["logprobs"] or ()], records[i].get("confidence")
            ratings = [logprob_summary(logprobs[part.start : part.stop]) for part in row.parts]
            rated[i] = updated(self._with_parts(records[i], row, ratings), logprob_summary(logprobs))
            rated[i] |= {"token_logprobs": logprobs, "confidence": levels["stated"][0] if stated is None else stated}
        return rated

    def inputs(self, records: Sequence[Record], desc: str | None = None) -> dict[int, RatingInputs]:
        """What the tuned model and the calibrator make of each record that has a reply, by its index."""
        rows = self._rows(records)
        known: dict[int, Any] = {i: {"logprobs": records[i].get("token_logprobs")} for i in rows}
        lengths = {i: None if found["logprobs"] is None else len(found["logprobs"]) for i, found in known.items()}
        unknown = [i for i, row in rows.items() if lengths[i] != len(row.answer_ids) - 1]
        known |= zip(unknown, self.model.base_levels([rows[i] for i in unknown], self.levels, desc), strict=True)
        inputs = {}
        for i, levels in zip(rows, self.model.tuned_levels(list(rows.values()), self.levels, desc), strict=True):
            row, logprobs = rows[i], known[i]["logprobs"]
            features = calibrator_inputs(row, levels["mean"], logprobs)
            if logprobs is not None and (ending := self._missing_ending(records[i], row, known[i].get("ending"))):
                features[0] = calibrator_inputs(row, levels["mean"], [*logprobs, ending])[0]
            traits = None if logprobs is None else profile(row, logprobs)
            inputs[i] = RatingInputs(row, levels["stated"], logprobs, features, self.is_blank(records[i]), traits)
        return inputs

    def apply(self, records: Sequence[Record], inputs: dict[int, RatingInputs]) -> list[Record]:
        """The records with their ratings, computed from the result of `inputs` without running the model."""
        rated = list(records)
        for i, read in inputs.items():
            stated = list(read.stated)
            estimates: list[float | None] = [None] * len(stated)
            is_far = bool(self.calibration and read.profile and self.calibration.is_out_of_range(read.profile))
            if self.calibration:
                estimates = self.calibration.estimate(read.features, read.text, is_far)
            if read.is_void:
                stated[0], estimates[0] = 0.0, 0.0 if self.calibration else None
            whole, *parts = (FieldRating(confidence=s, calibrated=e) for s, e in zip(stated, estimates, strict=True))
            rated[i] = self._with_parts(records[i], read.row, parts) | {"calibrated": whole["calibrated"]}
            rated[i].pop("out_of_range", None)
            if is_far and not read.is_void:
                rated[i]["out_of_range"] = True
            if self.states_level:
                rated[i]["confidence"] = whole["confidence"]
        return rated

    def rivals(self, train: Sequence[Record], records: list[Record]) -> dict[str, list[Record]]:
        """The untuned model's records under each scorer that needs no tuning, fitted on the graded `train`."""
        methods = {"base": records}
        if train:
            methods |= {"constant": rivals.constant(train, records), "logprob": rivals.logprob(train, records)}
            if (fields := rivals.by_field(records)) and self.spec.parts == "fields":
                methods["logprob_fields"] = rivals.logprob(rivals.by_field(train) or fields, fields)
        return methods

    def by_part(self, records: Sequence[Record]) -> dict[str, list[Record]]:
        """One record for each graded part of the replies, keyed by the suffix for its scorers' names: `_fields`."""
        return {"_fields": rivals.by_field(records)} if self.spec.parts == "fields" else {}

    def refit(self, pairs: Pairs, correct: Array, folds: Array) -> tuple[ReplyCalibration, list[Any]]:
        """A calibration that is fitted on newly graded replies, and each reply's estimate out of fold."""
        features, profiles = (
            np.array([read.features[0] for _, read in pairs]),
            [s.profile for _, s in pairs if s.profile],
        )
        if len(profiles) < len(pairs) / 2:
            raise ConfTunerError(
                "An upstream tells the log-probabilities only of replies that it writes. Give rows with references and "
                "no reply, or label a file from `conftuner serve --log` with this model, which keeps them."
            )
        calibration = ReplyCalibration.of(Calibrator.fit(features, correct), self._refit_fields(pairs), profiles)
        calibration = replace(calibration, least_ending=getattr(self.calibration, "least_ending", None))
        return calibration, out_of_fold(features, correct, folds).tolist()

    def _refit_fields(self, pairs: Pairs) -> Calibrator | None:
        """The calibrator for JSON fields: refitted if enough fields are graded, or else the adapter's current one."""
        graded = [
            [label, *features]
            for record, read in pairs
            for field, features in zip(read.row.parts, read.features[1:], strict=True)
            if (label := record["fields"][field.name].get("correct")) is not None
        ]
        if len(graded) < _FEWEST_FIELDS:
            return self.calibration.part if self.calibration else None
        table = np.array(graded, dtype=float)
        return Calibrator.fit(table[:, 1:], table[:, 0])

    def is_blank(self, record: Record) -> bool:
        """Whether the reply says nothing, apart from any thinking, label or confidence."""
        body = after_thinking(self.spec.prompt.read(record["response"] or "").body)
        return without_stated_confidence(body) in ("", self.spec.prompt.answer_label.strip())

    def _missing_ending(self, record: Record, row: LabelledRow, ending: float | None) -> float | None:
        """The log-probability of ending where a short reply was cut off. Its few tokens would look likely."""
        if not (self.calibration and self.calibration.is_short(row)):
            return None
        if record.get("hit_token_limit"):
            return _CUT_OFF
        # A logged reply has no such mark. It counts as cut off if the model would hardly have stopped there, and if
        # every right reply in training had a clearly likelier ending.
        least = self.calibration.least_ending
        if ending is None or least is None:
            return None
        return ending if ending < min(least - 1, _UNLIKELY_ENDING) else None

    def _rows(self, records: Sequence[Record]) -> dict[int, LabelledRow]:
        return {i: self.encode(record) for i, record in enumerate(records) if has_reply(record)}

    def _with_parts(self, record: Record, row: LabelledRow, ratings: Sequence[FieldRating]) -> Record:
        graded = record.get("fields", {})
        fields = {
            part.name: graded.get(part.name, {}) | rating for part, rating in zip(row.parts, ratings, strict=True)
        }
        return record | {"fields": graded | fields} if fields else record
