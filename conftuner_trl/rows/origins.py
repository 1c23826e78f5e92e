"""Where training rows and labels come from. A new label source needs an `Origin` and a `training_records` step."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import Any

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.prompting.replies import has_ended
from conftuner_trl.records import Record, is_gradable, updated, without

NO_LABELS = "The dataset has no row with a label. Give each row `correct` or `references`."


class Origin(StrEnum):
    """A row's label source: how it got its label. A record carries it as `row_origin`."""

    GIVEN = "given"
    GRADED = "graded"
    SAMPLED = "sampled"
    VARIED = "varied"
    MADE_UP = "made up"
    INFERRED = "inferred"
    UNLABELLED = "unlabelled"
    SMALL_TALK = "small talk"
    PRESERVED = "preserved"

    @property
    def is_rated(self) -> bool:
        """Whether the row teaches a confidence. The others only hold the model to the replies that it started with."""
        return self not in (Origin.SMALL_TALK, Origin.PRESERVED)

    @property
    def is_evidence(self) -> bool:
        """Whether the label says how often usual replies are right. `calibrated` is fitted on those rows alone."""
        return self in (Origin.GIVEN, Origin.GRADED)

    @property
    def is_real(self) -> bool:
        """Whether the reply is the one that the writer gave. Only those say what usual replies look like."""
        return self.is_evidence or self is Origin.UNLABELLED


def with_origin(record: Record) -> Record:
    """A user's record with its label source set as `row_origin`, once the collator has labelled it."""
    origin = Origin.GRADED if is_gradable(record) or record.get("graded_by") else Origin.GIVEN
    origin = next((kept for kept in (Origin.SAMPLED, Origin.VARIED) if record.get("row_origin") == kept), origin)
    return updated(record, {"row_origin": Origin.UNLABELLED if record["correct"] is None else origin})


def made_from(record: Record, response: str, correct: bool, origin: Origin = Origin.MADE_UP) -> Record:
    """The record's conversation with another reply. It stays in its group, so that the two are held out together."""
    kept = without(record, "response_ids", "tool_calls", "wrong_spans", "fields")
    return updated(kept, {"response": response, "correct": correct, "row_origin": origin})


def as_varied(replies: Sequence[Record]) -> list[Record]:
    """Those replies under prompt variants that are trained on: the graded ones that ended, to show how replies do."""
    whole = (reply for reply in replies if reply["correct"] is not None and has_ended(reply))
    return [updated(reply, {"row_origin": Origin.VARIED.value}) for reply in whole]


def ungraded_origin(record: Record) -> Origin:
    """The origin of a row that has no label: any that it names which is not rated, or else `UNLABELLED`."""
    return next((kind for kind in Origin if not kind.is_rated and record.get("row_origin") == kind), Origin.UNLABELLED)


def training_records(
    labelled: Sequence[Record], unlabelled: Sequence[Record], label: Callable[[Sequence[Record]], list[Record]]
) -> list[Record]:
    """All that is trained on, before it is encoded. Each record has a `response`, a `correct` and a `row_origin`.

    If no row is labelled, `label` gives those that the variant can grade by itself.
    """
    # The teacher estimates these rows' labels, and their fields' if the labelled rows have fields.
    unknown: dict[str, Any] = {"correct": None, "references": [], "wrong_spans": None}
    fields: Record = {"fields": {}} if any("fields" in record for record in labelled) else {}
    others = [updated(r | fields, unknown | {"row_origin": ungraded_origin(r)}) for r in unlabelled]
    if not (records := [*labelled, *others] if labelled else label(others)):
        raise ConfTunerError(NO_LABELS)
    return records
