"""Say whether a rater still holds on a log: its threshold's promise, and whether the traffic has drifted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from conftuner_trl.data.cells import read_grade
from conftuner_trl.data.columns import Columns
from conftuner_trl.data.files import read_table
from conftuner_trl.data.reading import read_rows
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.evaluation.drift import Traffic
from conftuner_trl.evaluation.drift_alarm import drifted
from conftuner_trl.groups import group_numbers
from conftuner_trl.hub.drift_baseline import read_drift_baseline
from conftuner_trl.hub.provenance import rater_name
from conftuner_trl.records import Record
from conftuner_trl.storage import read_json
from conftuner_trl.traffic.logs.gaps import gap_among
from conftuner_trl.traffic.watch.current_ratings import unseen, with_current_ratings
from conftuner_trl.traffic.watch.error_check import highest_rate, is_exceeded
from conftuner_trl.traffic.watch.evidence import DRAW_AN_AUDIT, Evidence, effective_size
from conftuner_trl.traffic.watch.sample import check_count

EXIT_STATUS = {"holds": 0, "alarm": 1, "unknown": 3}
_HEADINGS = {
    "holds": "The promise holds.",
    "alarm": "Alarm. Label a fresh `conftuner sample`, calibrate, and save a new threshold.",
    "unknown": "Can't tell whether the promise holds.",
}


def monitor(
    model: str, file: str, columns: Columns, last: int | None = None, base_model: str | None = None
) -> dict[str, Any]:
    """Check a log against the threshold and the drift baseline in a run's folder. Returns what `judge` does."""
    check_count("last", last)
    folder = Path(model)
    if not (folder / "conftuner.json").is_file():
        raise ConfTunerError(f"{model} has no conftuner.json. Give the output_dir of a run.")
    promise = read_json(folder / "threshold.json") if (folder / "threshold.json").exists() else None
    if promise and promise.get("rated_by") not in (None, rater_name(folder)):
        raise ConfTunerError(
            f"The threshold in {model} is for other weights. Save a new one with `conftuner threshold`."
        )
    column = promise["column"] if promise else "calibrated" if (folder / "calibration.json").exists() else "confidence"
    table = read_table(Path(file), columns.file_format())[-(last or 0) :]
    columns = columns.with_remembered(read_json(folder / "conftuner.json").get("columns", {}), table)
    is_rated = any(column in row for _, row in table)
    columns = replace(columns, confidence_column=column if is_rated else None)
    needed = [] if is_rated else ["question", "response"]
    reading = read_rows(table, file, needed, columns, is_log=True, needs_labels=False)
    records = [record if is_rated else record | {"confidence": None} for record in reading.records.values()]
    records = with_current_ratings(records, folder, column, base_model)
    kept = set(map(id, unseen(records, folder)[0]))  # the others are traffic still, but their labels say nothing
    records = [record if id(record) in kept else record | {"correct": None, "audit": None} for record in records]
    found = judge(records, column, promise, read_drift_baseline(folder))
    if found["holds"] and reading.skips_evidence():
        raise ConfTunerError("The promise can't be checked without the skipped rows. Mend them first.")
    notes = [*reading.notes, *([f"{len(reading.bad)} bad rows were skipped."] * bool(reading.bad))]
    return found | {"explanation": "\n".join([found["explanation"], *notes])}


def judge(
    records: Sequence[Record], column: str, promise: Mapping[str, Any] | None, baseline: Traffic
) -> dict[str, Any]:
    """Check the promised error rate and drift. Returns a `status` of `EXIT_STATUS`, figures and an `explanation`.

    Args:
        records: rated replies in the order that they were given, of which some may be labelled.
        column: the rating that is deployed.
        promise: the saved threshold's fields, if there is one.
        baseline: what such replies were like when the rater was measured.
    """
    status, found, said = _check_promise(records, column, promise)
    if gap := gap_among(records):
        status, said = "unknown" if status == "holds" else status, [*said, gap]
    # Training leaves out a reply that can't be rated, such as a dropped stream, so the baseline has none.
    rows, records = len(records), [record for record in records if not read_grade(record.get("unratable"))]
    said += [f"{rows - len(records)} replies could not be rated, and say nothing of drift."] * (rows > len(records))
    now = Traffic.of(records)
    other = "confidence" if column == "calibrated" else "calibrated"
    if drift := drifted(baseline, replace(now, traits={k: v for k, v in now.traits.items() if k != other})):
        names = " and ".join("the ratings" if name == column else name for name in drift)
        differing = f"these {len(records)} replies differ from those that the rater was measured on"
        said.append(f"Drift: {differing}, in {names}.")
    else:
        none_seen = f"No drift is seen in {len(records)} replies."
        said.append(none_seen if baseline.traits else "The folder has nothing to judge drift by.")
    status = "alarm" if drift else status
    return {
        "status": status,
        "holds": status == "holds",
        "rows": rows,
        **found,
        "drifted": bool(drift),
        "drift": drift,
        "explanation": "\n".join([_HEADINGS[status], *said]),
    }


@dataclass(frozen=True)
class _Tally:
    """The errors among some accepted replies. `worth` is how many independent ones they amount to."""

    accepted: int
    error: float | None
    worth: float
    is_exceeded: bool

    @classmethod
    def of(cls, records: Sequence[Record], groups: Sequence[int], max_error: float) -> "_Tally":
        wrong = np.array([record.get("correct") is False for record in records], dtype=float)
        worth = effective_size(wrong, np.array(groups, dtype=int))
        is_over = is_exceeded(wrong > 0, worth / max(1, len(wrong)), max_error)
        return cls(len(wrong), float(wrong.mean()) if len(wrong) else None, worth, is_over)


def _check_promise(
    records: Sequence[Record], column: str, promise: Mapping[str, Any] | None
) -> tuple[str, dict[str, Any], list[str]]:
    if not promise:
        unknown = {"accepted": 0, "error": None, "max_error": None, "error_exceeded": False, "thumbs": None}
        why = "No threshold is saved with the model, so there is no promised error rate to check."
        return "unknown", unknown, [why]
    most, evidence = promise["max_error"], Evidence.of(records)

    def is_accepted(record: Any) -> bool:
        return record.get(column) is not None and record[column] >= promise["threshold"]

    def thumbs_in(some: Sequence[Record]) -> _Tally:
        given = [r for r in some if is_accepted(r) and r.get("volunteered") and r.get("correct") is not None]
        return _Tally.of(given, range(len(given)), most)

    drawn = [i for i, record in enumerate(evidence.records) if is_accepted(record)]
    labelled = [i for i in drawn if evidence.records[i].get("correct") is not None]
    audit = _Tally.of([evidence.records[i] for i in labelled], evidence.groups[labelled].tolist(), most)
    reach = next((i + 1 for i, r in enumerate(records) if evidence.records and r is evidence.records[-1]), 0)
    thumbs, since = thumbs_in(records), thumbs_in(records[reach:])
    # However they were chosen, the replies that were marked wrong are at least that share of all the accepted ones.
    accepted = list(filter(is_accepted, records)) if thumbs.accepted else []
    floor = _Tally.of(accepted, group_numbers(accepted), most)

    said, status = [f"No accepted reply has a label from a random sample. {DRAW_AN_AUDIT}"], "unknown"
    if audit.error is not None:
        worst = (audit.error * len(labelled) + len(drawn) - len(labelled)) / len(drawn)
        bound = highest_rate(worst, audit.worth * len(drawn) / len(labelled))
        status = "alarm" if audit.is_exceeded else "holds" if bound <= most else "unknown"
        verdict = {"alarm": "is over", "holds": "is under", "unknown": "can't be told from"}[status]
        said = [
            f"In {evidence.basis}, {audit.error:.1%} of {audit.accepted} accepted replies with a label were wrong "
            f"(at most {bound:.1%}, at 95%). That {verdict} the promised {most * 100:g}%."
        ]
        if status == "holds" and (since.is_exceeded or 2 * reach < len(records)):
            status = "unknown"
            said.append(f"But {len(records) - reach} replies have come since. Audit those, with --last.")
    if thumbs.error is not None:
        later = f" Since the audit: {since.error:.1%} of {since.accepted}." if reach and since.error is not None else ""
        said.append(
            f"Users' thumbs, which are no random sample, call {thumbs.error:.1%} of {thumbs.accepted} accepted "
            f"replies wrong.{later}"
        )
    if floor.is_exceeded:
        status = "alarm"
        said += [f"Those marked wrong are {floor.error:.1%} of all accepted replies, which alone breaks the promise."]
    found = {"accepted": audit.accepted, "error": audit.error, "max_error": most, "error_exceeded": status == "alarm"}
    return status, found | {"thumbs": {"accepted": thumbs.accepted, "error": thumbs.error}}, said
