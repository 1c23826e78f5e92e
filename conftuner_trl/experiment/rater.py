"""The Rater: from a conversation and its reply to a rating. Runs, `predict`, the cascade and the server all use it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from conftuner_trl.calibration.claims import claims_nothing
from conftuner_trl.calibration.replies import ReplyCalibration, profile, slot_features
from conftuner_trl.calibration.sentences import sentence_features, text_of, word_profile
from conftuner_trl.kinds import Spec
from conftuner_trl.models.answering import logprob_summary, state_confidence
from conftuner_trl.models.local import LocalModel
from conftuner_trl.models.rating import BaseLevels
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.prompting.levels import Levels, LevelTree
from conftuner_trl.prompting.replies import is_data
from conftuner_trl.prompting.sentences import split_sentences
from conftuner_trl.prompting.thoughts import after_thinking
from conftuner_trl.records import FieldRating, Record, has_reply, updated
from conftuner_trl.rows.row import LabelledRow

# Log-probabilities of a reply's end: one that is known to be cut off, and the most at which one is taken to be.
_CUT_OFF, _UNLIKELY_ENDING = -20.0, -5.0


class RatingModel(Protocol):
    """A model whose distribution over the levels can be read: `LocalModel`, or `ServedModel` on an engine."""

    encoder: ChatEncoder

    def base_levels(self, rows: Sequence[LabelledRow], levels: LevelTree, label: str | None = None) -> list[BaseLevels]:
        """The levels with any activated LoRA off, and the log-probabilities of each reply."""

    def tuned_levels(self, rows: Sequence[LabelledRow], levels: LevelTree, label: str | None = None) -> list[Levels]:
        """The levels with the adapter on."""


@dataclass(frozen=True)
class SlotInputs:
    """One reply's tokens and log-probabilities, and each slot's stated level and inputs to the calibrator.

    A reply `is_void` if there is nothing in it to accept. Its `profile` tells whether it is out of range.
    """

    row: LabelledRow
    stated: list[float]
    logprobs: list[float] | None
    features: list[list[float]]
    is_void: bool
    profile: list[float] | None


@dataclass
class Rater:
    """Rates the replies that were given under one spec. A record without a reply is left as it is.

    Attributes:
        model: the model, in this process or on an engine.
        spec: how it is used.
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

    @cached_property
    def levels(self) -> LevelTree:
        """The tokens of the prompt's scale."""
        return self.spec.levels(self.model.encoder)

    def encode(self, record: Record) -> LabelledRow:
        """The tokens of a record that has a reply."""
        return self.spec.encode(record, self.levels)

    def rate(self, records: Sequence[Record], label: str | None = None) -> list[Record]:
        """The records with `calibrated`, their parts' ratings, and if it `states_level` their `confidence`."""
        return self.apply(records, self.inputs(records, label) if self.states_level or self.calibration else {})

    def stated(self, records: Sequence[Record], are_own: Sequence[bool], label: str | None = None) -> list[Record]:
        """The records, with a confidence written into each reply unless it `states_level`.

        One that a reply has already is kept only if the tuned model wrote it: `are_own` says which replies are its.
        """
        if self.states_level or not isinstance(self.model, LocalModel):
            return list(records)
        unstated = [
            r if own and self.spec.states_confidence and not is_data(r["response"] or "") else r | {"confidence": None}
            for r, own in zip(records, are_own, strict=True)
        ]
        return state_confidence(self.model, self.spec.prompt, unstated, label)

    def untuned(self, records: Sequence[Record], label: str | None = None) -> list[Record]:
        """The records with their replies' log-probabilities, and the untuned model's level if they state none."""
        rated, rows = list(records), self._rows(records)
        found = self.model.base_levels(list(rows.values()), self.levels, label)
        for (i, row), levels in zip(rows.items(), found, strict=True):
            logprobs, stated = [round(value, 5) for value in levels["logprobs"] or ()], records[i].get("confidence")
            ratings = [logprob_summary(logprobs[part.start : part.stop]) for part in row.parts]
            rated[i] = updated(self._with_parts(records[i], row, ratings), logprob_summary(logprobs))
            rated[i] |= {"token_logprobs": logprobs, "confidence": levels["stated"][0] if stated is None else stated}
        return rated

    def inputs(self, records: Sequence[Record], label: str | None = None) -> dict[int, SlotInputs]:
        """What the tuned model and the calibrator make of each record that has a reply, by its index."""
        rows = self._rows(records)
        if self.spec.is_verifier:
            found = self.model.tuned_levels(list(rows.values()), self.levels, label)
            return {
                i: self._sentence_inputs(records[i], rows[i], levels) for i, levels in zip(rows, found, strict=True)
            }
        known: dict[int, Any] = {i: {"logprobs": records[i].get("token_logprobs")} for i in rows}
        lengths = {i: None if found["logprobs"] is None else len(found["logprobs"]) for i, found in known.items()}
        unknown = [i for i, row in rows.items() if lengths[i] != len(row.answer_ids) - 1]
        known |= zip(unknown, self.model.base_levels([rows[i] for i in unknown], self.levels, label), strict=True)
        inputs = {}
        for i, levels in zip(rows, self.model.tuned_levels(list(rows.values()), self.levels, label), strict=True):
            row, logprobs = rows[i], known[i]["logprobs"]
            features = slot_features(row, levels["mean"], logprobs)
            if logprobs is not None and (ending := self._missing_ending(records[i], row, known[i].get("ending"))):
                features[0] = slot_features(row, levels["mean"], [*logprobs, ending])[0]
            traits = None if logprobs is None else profile(row, logprobs)
            inputs[i] = SlotInputs(row, levels["stated"], logprobs, features, self.is_blank(records[i]), traits)
        return inputs

    def _sentence_inputs(self, record: Record, row: LabelledRow, levels: Levels) -> SlotInputs:
        features = sentence_features(row, levels["mean"], self.model.encoder)
        # With fewer sentences to doubt, a reply that was cut off early would look good.
        is_cut_off = self._missing_ending(record, row, None) is not None
        is_void = is_cut_off or claims_nothing(record["response"] or "")
        return SlotInputs(row, levels["stated"], None, features, is_void, word_profile(row, features))

    def apply(self, records: Sequence[Record], inputs: dict[int, SlotInputs]) -> list[Record]:
        """`rate`, from the records' `inputs`."""
        rated = list(records)
        for i, slots in inputs.items():
            stated = list(slots.stated)
            estimates: list[float | None] = [None] * len(stated)
            if self.calibration:
                estimates = self.calibration.estimate(slots.features, text_of(slots.row.answer_ids, self.model.encoder))
            if slots.is_void:
                stated[0], estimates[0] = 0.0, 0.0 if self.calibration else None
            whole, *parts = (FieldRating(confidence=s, calibrated=e) for s, e in zip(stated, estimates, strict=True))
            rated[i] = self._with_parts(records[i], slots.row, parts) | {"calibrated": whole["calibrated"]}
            rated[i].pop("out_of_range", None)
            traits = None if slots.is_void else slots.profile
            if self.calibration and traits and self.calibration.is_out_of_range(traits):
                rated[i]["out_of_range"] = True
            if self.states_level:
                rated[i]["confidence"] = whole["confidence"]
        return rated

    def is_blank(self, record: Record) -> bool:
        """Whether the reply says nothing, apart from any thinking, label or confidence."""
        body = after_thinking(self.spec.prompt.read(record["response"] or "").body)
        return body.strip() in ("", self.spec.prompt.answer_label.strip())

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
        if self.spec.is_verifier:
            is_graded, spans = record.get("correct") is not None, split_sentences(record["response"] or "")
            sentences = [
                {"start": start, "end": end, **rating} | ({"correct": part.correct} if is_graded else {})
                for (start, end), part, rating in zip(spans, row.parts, ratings, strict=True)
            ]
            return updated(record, {"sentences": sentences})
        graded = record.get("fields", {})
        fields = {
            part.name: graded.get(part.name, {}) | rating for part, rating in zip(row.parts, ratings, strict=True)
        }
        return record | {"fields": graded | fields} if fields else record
