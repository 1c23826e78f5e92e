"""Say whether a rater still holds on a log: its threshold's promise, and whether the traffic has drifted."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from scipy.stats import binomtest

from conftuner_trl.artifacts.reference import Reference, read_reference
from conftuner_trl.data.columns import Columns
from conftuner_trl.data.files import is_blank, read_table
from conftuner_trl.data.reading import read_rows
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.metrics.drift import drifted, traits
from conftuner_trl.metrics.threshold import graded_sample
from conftuner_trl.records import Record, updated
from conftuner_trl.storage import default_cache_dir, read_json
from conftuner_trl.workflows.sample import check_count

# The chance of a false alarm on the error rate. With that of drift, it stays under 5%.
_RISK = 0.025


def monitor(model: str, file: str, columns: Columns, last: int | None = None) -> dict[str, Any]:
    """`judge`, for a run's folder and a log. A log without ratings is rated first, and only that loads the model."""
    check_count("last", last)
    folder = Path(model)
    if not (folder / "conftuner.json").is_file():
        raise ConfTunerError(f"{model} has no conftuner.json. Give the output_dir of a run.")
    promise = read_json(folder / "threshold.json") if (folder / "threshold.json").exists() else None
    column = promise["column"] if promise else "calibrated" if (folder / "calibration.json").exists() else "confidence"
    table = read_table(Path(file), columns.file_format())[-(last or 0) :]
    if any(not is_blank(row.get(column)) for _, row in table):
        reading = read_rows(table, file, [], replace(columns, confidence_column=column), is_log=True)
        records = [updated(record, {column: record["confidence"]}) for record in reading.records.values()]
    else:
        from conftuner_trl.workflows.ask import ConfidentModel

        rater = ConfidentModel(model, cache_dir=default_cache_dir())
        reading = rater.reading(table, columns, file)
        records = rater.rate_records([r for r in reading.records.values() if r["response"] is not None], "Rating")
    found = judge(records, column, promise, read_reference(folder))
    notes = [*reading.notes, *([f"{len(reading.bad)} bad rows were skipped."] * bool(reading.bad))]
    return found | {"explanation": "\n".join([found["explanation"], *notes])}


def judge(
    records: Sequence[Record], column: str, promise: Mapping[str, Any] | None, reference: Reference
) -> dict[str, Any]:
    """Whether the rater `holds`, the figures behind that, and an `explanation`.

    Args:
        records: rated replies, of which some may be graded.
        column: the rating that is deployed.
        promise: the saved threshold's fields, if there is one.
        reference: what such replies were like when the rater was measured.
    """
    found, said = _error(records, column, promise)
    drift = drifted(reference, traits(records, column))
    if drift:
        names = " and ".join("the ratings" if name == column else name for name in drift)
        said += f"\nDrift: these {len(records)} replies differ from those that the rater was measured on, in {names}."
    else:
        said += (
            f"\nNo drift is seen in {len(records)} replies."
            if reference
            else "\nThe folder has nothing to judge drift by."
        )
    holds = not (drift or found["error_exceeded"])
    heading = "No alarm." if holds else "Alarm. Label a fresh `conftuner sample`, calibrate, and save a new threshold."
    return {
        "holds": holds,
        "rows": len(records),
        **found,
        "drifted": bool(drift),
        "drift": drift,
        "explanation": f"{heading}\n{said}",
    }


def _error(records: Sequence[Record], column: str, promise: Mapping[str, Any] | None) -> tuple[dict[str, Any], str]:
    unknown = {"accepted": 0, "error": None, "max_error": promise and promise["max_error"], "error_exceeded": False}
    if not promise:
        return unknown, "No threshold is saved with the model, so there is no promised error rate to check."
    evidence, basis = graded_sample(records)
    ratings: list[Any] = [record.get(column) for record in evidence]
    grades = [
        r["correct"]
        for r, rating in zip(evidence, ratings, strict=True)
        if rating is not None and rating >= promise["threshold"]
    ]
    if not grades:
        return unknown, "No accepted reply has a label, so the error rate is unknown. See `conftuner sample`."
    wrong, most = grades.count(False), promise["max_error"]
    is_exceeded = bool(binomtest(wrong, len(grades), most, "greater").pvalue < _RISK)
    low, high = binomtest(wrong, len(grades)).proportion_ci()
    verdict = "is over" if is_exceeded else "is under" if high <= most else "can't be told from"
    said = (
        f"Of {len(grades)} accepted replies with a label, {wrong / len(grades):.1%} were wrong (95% interval {low:.1%} "
        f"to {high:.1%}). That {verdict} the promised {most * 100:g}%. {basis}"
    )
    return unknown | {"accepted": len(grades), "error": wrong / len(grades), "error_exceeded": is_exceeded}, said
