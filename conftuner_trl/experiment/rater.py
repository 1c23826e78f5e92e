"""Put ratings into records: the stated confidence and `calibrated`, for each reply and each of its fields."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from conftuner_trl.artifacts.calibration import Calibration, slot_features
from conftuner_trl.models.answering import logprob_summary
from conftuner_trl.models.rating import BaseLevels, Levels
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.prompting.prompts import Prompt
from conftuner_trl.prompting.replies import after_thinking, parse_reply
from conftuner_trl.prompting.rows import LabelledRow, encode_row
from conftuner_trl.prompting.scales import get_scale
from conftuner_trl.records import FieldRating, Record, has_reply, updated

# Log-probabilities of a reply's end: one that is known to be cut off, and the most at which one is taken to be.
_CUT_OFF, _UNLIKELY_ENDING = -20.0, -5.0


class RatingModel(Protocol):
    """A model whose distribution over the levels can be read."""

    encoder: ChatEncoder

    def base_levels(self, rows: Sequence[LabelledRow], levels: LevelTree, label: str | None = None) -> list[BaseLevels]:
        """The levels with any activated LoRA off, and the log-probabilities of each reply."""

    def tuned_levels(self, rows: Sequence[LabelledRow], levels: LevelTree, label: str | None = None) -> list[Levels]:
        """The levels with the adapter on."""


@dataclass
class Rater:
    """Rates the replies that were given under one prompt. A record without a reply is left as it is.

    Attributes:
        model: the model.
        prompt: how the questions were asked.
        calibration: what gives `calibrated`, if the adapter has one.
        with_fields: whether to rate each field of a JSON reply too.
        states_level: whether `confidence` is the level that is read here, and not one that the reply holds. Under an
            application's own prompt it always is.
    """

    model: RatingModel
    prompt: Prompt
    calibration: Calibration | None = None
    with_fields: bool = False
    states_level: bool = False

    @cached_property
    def levels(self) -> LevelTree:
        """The tokens of the prompt's scale."""
        return LevelTree(self.model.encoder, get_scale(self.prompt.scale))

    def encode(self, record: Record) -> LabelledRow:
        """The tokens of a record that has a reply."""
        return encode_row(record, self.prompt, self.model.encoder, self.levels, self.with_fields)

    def untuned(self, records: Sequence[Record], label: str | None = None) -> list[Record]:
        """The records with their replies' log-probabilities, and the untuned model's level if they state none."""
        rated, rows = list(records), self._rows(records)
        found = self.model.base_levels(list(rows.values()), self.levels, label)
        for (i, row), levels in zip(rows.items(), found, strict=True):
            logprobs, stated = [round(value, 5) for value in levels["logprobs"] or ()], records[i].get("confidence")
            ratings = [logprob_summary(logprobs[field.start : field.stop]) for field in row.fields]
            rated[i] = updated(_with_fields(records[i], row, ratings), logprob_summary(logprobs))
            rated[i] |= {"token_logprobs": logprobs, "confidence": levels["stated"][0] if stated is None else stated}
        return rated

    def inputs(self, records: Sequence[Record], label: str | None = None) -> dict[int, "SlotInputs"]:
        """What the tuned model and the calibrator make of each record that has a reply, by its index."""
        rows = self._rows(records)
        logprobs = {i: records[i].get("token_logprobs") for i in rows}
        unknown = [i for i, known in logprobs.items() if known is None or len(known) != len(rows[i].answer_ids) - 1]
        read = self.model.base_levels([rows[i] for i in unknown], self.levels, label)
        logprobs |= {i: levels["logprobs"] for i, levels in zip(unknown, read, strict=True)}
        endings = {i: levels.get("ending") for i, levels in zip(unknown, read, strict=True)}
        found = self.model.tuned_levels(list(rows.values()), self.levels, label)
        inputs = {}
        for (i, row), levels in zip(rows.items(), found, strict=True):
            features = slot_features(row, levels["mean"], logprobs[i])
            if (ending := self._missing_ending(records[i], row, endings.get(i))) and (known := logprobs[i]) is not None:
                features[0] = slot_features(row, levels["mean"], [*known, ending])[0]
            inputs[i] = SlotInputs(row, levels["stated"], logprobs[i], features, self.is_blank(records[i]))
        return inputs

    def is_blank(self, record: Record) -> bool:
        """Whether the reply says nothing, apart from any thinking or confidence."""
        text = record["response"] or ""
        return not (after_thinking(text) if self.prompt.is_own else parse_reply(text, self.prompt.scale).answer).strip()

    def _missing_ending(self, record: Record, row: LabelledRow, ending: float | None) -> float | None:
        """The log-probability of ending where a short reply was cut off. Its few tokens would look likely."""
        if not (self.calibration and self.calibration.is_short(row)):
            return None
        if record.get("hit_token_limit"):
            return _CUT_OFF
        # Nothing says that this one was cut, but the model would not have stopped there.
        return ending if ending and ending < _UNLIKELY_ENDING and self.calibration.reply.lowest else None

    def rate(self, records: Sequence[Record], label: str | None = None) -> list[Record]:
        """The records with `calibrated`, and see `states_level`."""
        return self.apply(records, self.inputs(records, label))

    def apply(self, records: Sequence[Record], inputs: dict[int, "SlotInputs"]) -> list[Record]:
        """`rate`, from the records' `inputs`."""
        rated = list(records)
        for i, slots in inputs.items():
            estimates = self.calibration.estimate(slots.features) if self.calibration else [None] * len(slots.stated)
            stated = slots.stated
            if slots.is_blank:  # there is nothing in it to be right
                stated, estimates = [0.0] * len(stated), [None if e is None else 0.0 for e in estimates]
            whole, *fields = (FieldRating(confidence=s, calibrated=e) for s, e in zip(stated, estimates, strict=True))
            rated[i] = _with_fields(records[i], slots.row, fields) | {"calibrated": whole["calibrated"]}
            if self.prompt.is_own or self.states_level:
                rated[i]["confidence"] = whole["confidence"]
        return rated

    def _rows(self, records: Sequence[Record]) -> dict[int, LabelledRow]:
        return {i: self.encode(record) for i, record in enumerate(records) if has_reply(record)}


@dataclass(frozen=True)
class SlotInputs:
    """One reply's tokens and log-probabilities, and each slot's stated level and inputs to the calibrator."""

    row: LabelledRow
    stated: list[float]
    logprobs: list[float] | None
    features: list[list[float]]
    is_blank: bool = False


def _with_fields(record: Record, row: LabelledRow, ratings: Sequence[FieldRating]) -> Record:
    if not row.fields:
        return record
    graded = record.get("fields", {})
    return record | {
        "fields": graded | {f.name: graded.get(f.name, {}) | r for f, r in zip(row.fields, ratings, strict=True)}
    }
