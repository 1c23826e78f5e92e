"""A tuned model, ready to answer questions and to rate replies."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from conftuner_trl.adapters.rater import Rater, RatingInputs, RatingModel
from conftuner_trl.data.columns import Columns
from conftuner_trl.data.files import Table, is_blank
from conftuner_trl.data.objects import as_table, plain
from conftuner_trl.data.reading import BadRowError, Reading, read_rows
from conftuner_trl.engine.frozen import FrozenCache
from conftuner_trl.engine.key_value_store import KeyValueStore
from conftuner_trl.engine.reuse import Reuse
from conftuner_trl.errors import ConfTunerError, check_fraction
from conftuner_trl.evaluation.drift import Traffic
from conftuner_trl.evaluation.drift_alarm import drifted
from conftuner_trl.grading import Grader, grade_ungraded
from conftuner_trl.grading.clarifying import ModelClarifier
from conftuner_trl.hub import drift_baseline
from conftuner_trl.hub.calibration_file import calibration_for, read_calibration
from conftuner_trl.hub.checks import Check, make_checks
from conftuner_trl.hub.metadata import local_folder, read_metadata, read_optional, source_of, spec_of
from conftuner_trl.hub.provenance import rater_name
from conftuner_trl.hub.saved_threshold import COLUMNS, read_threshold
from conftuner_trl.models.answering import answer_missing, in_chunks
from conftuner_trl.models.chat import Log, Writer
from conftuner_trl.models.loading import context_length
from conftuner_trl.models.local import LocalModel
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.records import FieldRating, Record, SentenceRating, has_reply, without
from conftuner_trl.rows.lengths import length_check
from conftuner_trl.storage import fingerprint, well_formed
from conftuner_trl.wings import find

logger = logging.getLogger(__name__)
# The most memory, on the model's device, for the keys and values that answering leaves for rating, and again for the
# states between its passes.
_STATE_BYTES = 2 * 10**9
_FEWEST_TO_COMPARE = 20


@dataclass(frozen=True)
class Answer:
    """A model's answer and its ratings. `answer` is None if it `abstained`; `response` is its whole text either way.

    `failure` says why there is no reply, or no rating.
    """

    answer: str | None
    confidence: float | None
    abstained: bool
    response: str
    calibrated: float | None = None
    sentences: list[SentenceRating] | None = None
    failure: str | None = None

    @staticmethod
    def of(record: Record) -> "Answer":
        """The answer and the ratings that a rated record holds."""
        return Answer(
            None if record["abstained"] else record["answer"],
            record["confidence"],
            record["abstained"],
            record["response"] or "",
            record.get("calibrated"),
            record.get("sentences"),
            record.get("reply_failure") or record.get("rating_failure"),
        )


class Rating(TypedDict):
    """How likely a reply is to be right.

    Attributes:
        confidence: the number that the model writes, from 0 to 1.
        calibrated: the best estimate, which also draws on the reply's log-probabilities. None if the weights have
            changed since it was fitted.
        abstained: whether it is blank, or with a threshold falls under that or has no rating.
        out_of_range: there only if the conversation is far from those that the model was fitted on.
        fields: for a JSON reply, the `confidence` and `calibrated` of each field.
        sentences: from a verifier, the same for each sentence, with its `start` and `end` in the reply.
    """

    confidence: float | None
    calibrated: float | None
    abstained: bool
    out_of_range: NotRequired[bool]
    fields: NotRequired[dict[str, FieldRating]]
    sentences: NotRequired[list[SentenceRating]]


class ConfidentModel:
    """An adapter or an exported model, from a folder or a Hub id.

    Args:
        adapter: a run's folder, an exported one, or a Hub id.
        threshold: abstain below this. By default, the one stored by `conftuner threshold --save`, if any.
        max_new_tokens: the longest reply. By default, as in training.
        base_model: where the adapter's base model is, if not where it was in training.
        column: what the threshold applies to: `confidence` or `calibrated`. By default, as for any stored one,
            and otherwise `calibrated` for a verifier.
        cache_dir: where to keep replies and ratings, so that an interrupted `predict` resumes.
        upstream: the address of a llama.cpp or vLLM server that runs the model, in place of this process.
        upstream_model: the tuned model's name there, if it has several.
        writer: what writes the replies that rows lack, in place of the model itself.
    """

    def __init__(
        self,
        adapter: str | Path,
        threshold: float | None = None,
        max_new_tokens: int | None = None,
        base_model: str | None = None,
        column: str | None = None,
        cache_dir: str | Path | None = None,
        upstream: str | None = None,
        upstream_model: str | None = None,
        writer: Writer | None = None,
    ) -> None:
        check_fraction("threshold", threshold)
        if max_new_tokens is not None and max_new_tokens < 1:
            raise ConfTunerError(f"max_new_tokens is {max_new_tokens}. It must be 1 or more.")
        saved, calibration = read_metadata(str(adapter)), read_calibration(str(adapter))
        stored = read_threshold(str(adapter))
        if stored and threshold is None and column not in (None, stored.column):
            raise ConfTunerError(f"The saved threshold is for {stored.column}. Give a threshold for {column} too.")
        self.threshold = stored.threshold if stored and threshold is None else threshold
        self.name, self.spec = str(adapter), spec_of(saved)
        usual = self.spec.threshold_column if calibration else "confidence"
        self.column = column or (stored.column if stored else usual)
        if self.column not in COLUMNS[: 2 if calibration else 1]:
            raise ConfTunerError(
                f"{adapter} gives no {self.column!r} to apply the threshold to. See `conftuner calibrate`."
            )
        self.prompt, self.max_new_tokens = self.spec.prompt, max_new_tokens or self.spec.max_new_tokens

        source = source_of(str(adapter), saved, base_model)
        if not upstream:
            source.check_memory()
        self.weights, self._has_run = source.digests(), False
        # What a log's `logprobs_of` must be, for its log-probabilities to be this model's.
        self.identity = fingerprint(
            [self.weights.get("base model") or saved["base_model"], self.spec.activated or self.weights]
        )
        current = calibration_for(self.name, self.weights)
        is_altered = calibration is not None and current is None
        self.rated_by = rater_name(folder := local_folder(self.name)) + "-altered" * is_altered
        if stored and threshold is None:
            stored.check_is_for(folder, is_altered)
        if is_altered and self.column == "calibrated":
            if self.threshold:
                raise ConfTunerError(
                    f"The threshold is for `calibrated`, and the weights have changed since {adapter} was calibrated. "
                    "Run `conftuner calibrate`, or add --column confidence."
                )
            self.column = "confidence"
        self.max_length = context_length(source.config())
        frozen = FrozenCache(_STATE_BYTES) if self.spec.activated else None
        reuse = Reuse(KeyValueStore(_STATE_BYTES), frozen, read_ahead={})
        encoder, cache = ChatEncoder.for_prompt(source.tokenizer(), self.prompt), Path(cache_dir) if cache_dir else None
        invocation = self.spec.invocation(self.spec.levels(encoder))
        self.local = LocalModel(source, encoder, cache, reuse=reuse, invocation_length=len(invocation))
        self.served: Any = None
        if upstream:
            served_model = find("traffic.serving.served:ServedModel", "An upstream")
            self.served = served_model(upstream, encoder, invocation, upstream_model)
            if source.adapter and not self.served.engine.has_adapter:
                raise ConfTunerError(f"{adapter} is an adapter, and the upstream's model has none. Start it with one.")
        self.rater = Rater.of(self.served or self.local, self.spec, current)
        self.writer: Writer = writer or ((self.served or self.local) if self.spec.writes else Log())

    def checks(self, model: RatingModel) -> list[Check]:
        """How `model` rates the conversations that an upstream is checked on."""
        levels = self.rater.levels
        return make_checks(self.spec, levels, lambda rows: enumerate(model.tuned_levels(rows, levels)))

    def check_upstream(self, tolerance: float | None = None) -> None:
        """Refuse an upstream that doesn't run this model. A model that has no stored ratings is loaded to get them."""
        if self.served:
            find("traffic.serving.upstream_checks:check_upstream")(self, tolerance)

    def ask(self, question: str, context: str | None = None, response: str | None = None) -> Answer:
        """Answer one question, with a confidence. Given a `response`, rate that instead."""
        if not question.strip():
            raise ConfTunerError("The question is empty.")
        (record,) = self.rate_records(
            [well_formed({"question": question.strip(), "context": context, "response": response})]
        )
        return Answer.of(record)

    def rate(self, messages: Sequence[Any], tools: list[dict[str, Any]] | None = None) -> Rating:
        """Rate the assistant's reply that ends a conversation. It may be in any form that a file's is."""
        (record,) = self.read([("The conversation", plain({"messages": messages, "tools": tools}))])
        if record["response"] is None:
            raise ConfTunerError("The conversation must end with the assistant's reply, which is what is rated.")
        return rating_of(self.rate_records([record])[0])

    def predict(self, rows: Any, progress: bool = False, **columns: Any) -> list[dict[str, Any]]:
        """Each row, with a `response` if it had no reply, and with the keys of a `Rating`.

        Args:
            rows: a list, a DataFrame or a `Dataset`, with the columns that a file may have.
            progress: whether to show a progress bar.
            columns: the column flags of `conftuner predict`, such as `response_column` or `skip_bad_rows`.
        """
        if not (table := as_table(rows)):
            return []
        reading = self.reading(table, Columns(**columns))
        return self.with_ratings(
            reading, self.rate_records(list(reading.records.values()), "Rating" if progress else None)
        )

    def read(self, table: Table, columns: Columns | None = None, source: str = "The data") -> list[Record]:
        """Rows as records, without the checks of `reading`. A `response` of None is a reply to be written."""
        try:
            return list(self._read(table, columns or Columns(), source).records.values())
        except BadRowError as error:
            raise ConfTunerError(error.problem) from error

    def reading(self, table: Table, columns: Columns, source: str = "The data") -> Reading:
        """A table, read with any column flags that the run remembers, and with each row checked against the model."""
        reading = self._read(table, columns.with_remembered(self.spec.columns, table), source)
        reading.without_unratable()
        reading.keep_only(self._length_check())
        if isinstance(self.writer, Log):
            reading.keep_only(self.writer.check)
        return reading

    def _length_check(self) -> Callable[[Record], None]:
        return length_check(self.prompt, self.local.encoder, self.max_new_tokens, self.max_length)

    def _read(self, table: Table, columns: Columns, source: str) -> Reading:
        columns = replace(columns, user_template=getattr(self.prompt, "template", None))
        reading = read_rows(table, source, ["question"], columns, is_log=True, needs_labels=False)
        for record in reading.records.values():
            record.setdefault("response", None)
        return reading

    def with_ratings(self, reading: Reading, rated: Sequence[Record]) -> list[dict[str, Any]]:
        """The table's rows with their records' ratings. Any other keeps its place, and says why it has none."""
        by_index = dict(zip(reading.records, rated, strict=True))
        unrated: Record = {"confidence": None, "abstained": self.threshold is not None}
        unread = f"The row doesn't have {reading.columns.only_rows}. To rate it, change --only_rows."
        return [
            with_rating(row, by_index.get(index) or unrated | {"rating_failure": reading.bad.get(index, unread)})
            for index, (_, row) in enumerate(reading.table)
        ]

    def rate_records(self, records: Sequence[Record], desc: str | None = None) -> list[Record]:
        """Answer the records that have no reply, and rate them all. Warns if they are unlike the training data."""
        rated: list[Record] = []
        for chunk, inputs in self.answer_and_read(records, desc):
            rated += map(self.with_abstention, self.rater.apply(chunk, inputs))
        traits = list(drifted(self._drift_baseline, Traffic.of(rated))) if len(rated) >= _FEWEST_TO_COMPARE else []
        if traits or sum(bool(record.get("out_of_range")) for record in rated) > len(rated) / 2:
            how = f" in {' and '.join(traits)}" if traits else ""
            logger.warning(
                f"Warning: these rows are unlike the training data{how}, so the ratings may be off. Grade about 100 "
                "of them, and run `conftuner calibrate`."
            )
        return rated

    @cached_property
    def _drift_baseline(self) -> Traffic:
        read_optional(
            self.name, drift_baseline.FILE_NAME, drift_baseline.FORMAT_VERSION
        )  # which fetches it from the Hub
        return drift_baseline.read_drift_baseline(local_folder(self.name))

    def answer_and_read(
        self, records: Sequence[Record], desc: str | None = None, is_refit: bool = False
    ) -> Iterator[tuple[list[Record], dict[int, RatingInputs]]]:
        """Each chunk of the records with its replies, and the calibrator's inputs if there is one or it `is_refit`."""
        # The weights are loaded on first use, and the calibration was read before.
        if not (self._has_run or self.served) and self.local.source.digests() != self.weights:
            raise ConfTunerError(f"The weights of {self.name} have changed since it was opened. Open it again.")
        self._has_run, check_length = True, self._length_check()
        for record in records:
            check_length(record)
        writes_own = self.writer in (self.served, self.local)
        for chunk in in_chunks(records, desc):
            replied = answer_missing(self.writer, self.prompt, chunk, self.max_new_tokens)
            are_own = [writes_own and record.get("response") is None for record in chunk]
            replied = [
                record if is_new or self._trusts_logprobs(record, is_refit) else without(record, "token_logprobs")
                for record, is_new in zip(replied, are_own, strict=True)
            ]
            replied = self.rater.stated(replied, are_own)
            needs_inputs = is_refit or self.rater.states_level or self.rater.calibration
            yield replied, self.rater.inputs(replied) if needs_inputs else {}
            self.local.forget()

    def _trusts_logprobs(self, record: Record, is_refit: bool) -> bool:
        """Whether to use the log-probabilities that a row came with."""
        if not self.served:  # a model in this process computes them itself
            return False
        # Those that don't say whose they are will do for a refit, which then learns their scale.
        return record["logprobs_of"] == self.identity if "logprobs_of" in record else is_refit

    def grade(self, records: Sequence[Record], grader: Grader) -> list[Record]:
        """The records, graded where they aren't yet. A model in this process says which answer an unclear one gave."""
        clarify = None if self.served else ModelClarifier(self.local, self.prompt)
        return grade_ungraded(records, grader, self.prompt.scale, clarify)

    def with_abstention(self, record: Record) -> Record:
        """The rated record with `abstained` and `rated_by`."""
        value: Any = record.get(self.column) if has_reply(record) else None
        is_under = self.threshold is not None and (value is None or value < self.threshold)
        return record | {"abstained": is_under or self.rater.is_blank(record), "rated_by": self.rated_by}


def rating_of(record: Record) -> Rating:
    """The rating in a rated record."""
    rating = Rating(confidence=record["confidence"], calibrated=record.get("calibrated"), abstained=record["abstained"])
    if record.get("out_of_range"):
        rating["out_of_range"] = True
    if fields := record.get("fields"):
        kept = ("confidence", "calibrated", "correct")
        rating["fields"] = {name: {k: v for k, v in field.items() if k in kept} for name, field in fields.items()}  # type: ignore[misc]
    if "sentences" in record:
        rating["sentences"] = record["sentences"]
    return rating


def with_rating(row: Mapping[str, Any], record: Record) -> dict[str, Any]:
    """A user's row, with the record's reply, rating and any grade. A value in their way is kept as `input_NAME`."""
    added: dict[str, Any] = {"response": record["response"]} if "response" in record else {}
    added |= rating_of(record)
    added |= {
        key: record.get(key)
        for key in ("correct", "volunteered", "rated_by", "reply_failure", "rating_failure")
        if record.get(key) is not None
    }
    if "correct" in row and not is_blank(row["correct"]):
        added.pop("correct", None)  # it is the row's own grade, as the user spelled it
    displaced = {f"input_{k}": row[k] for k in added if k in row and not is_blank(row[k]) and row[k] != added[k]}
    # The output of an earlier try may come back as input, with a failure that this one has got past.
    past = {"reply_failure", "rating_failure", "out_of_range"} - set(added) if record["confidence"] is not None else ()
    return {key: None if key in past else value for key, value in {**row, **displaced, **added}.items()}
