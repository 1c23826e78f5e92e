"""Read a file of replies with the ratings that a model gives them now, and without the rows that it was fitted on."""

import logging
from pathlib import Path
from typing import Any

from conftuner_trl.data.splits import sample
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.hub.fitted_rows import fitted_rows, without_rows
from conftuner_trl.hub.provenance import rater_name
from conftuner_trl.records import Record, updated, without
from conftuner_trl.storage import default_cache_dir

logger = logging.getLogger(__name__)
# Ratings that don't say whose they are stand if this many of them come out the same again, to within this much.
_SPOT_CHECKS, _TOLERANCE = 20, 0.011


def with_current_ratings(records: list[Record], folder: Path, column: str, base_model: str | None) -> list[Record]:
    """The records, with the model's own rating under `column` and `confidence`. It is loaded only if some lack that."""
    name = rater_name(folder)
    has_text = [record.get("response") is not None and bool(record.get("question")) for record in records]
    others = (record.get("rated_by") not in (None, "", name) for record in records)
    if any(is_other and not text for is_other, text in zip(others, has_text, strict=True)):
        raise ConfTunerError(f"These ratings are not those of {folder}, and the file has no replies to rate again.")
    stale = [
        i
        for i, record in enumerate(records)
        if has_text[i]
        and record.get("rated_by") != name
        and not (record.get("unratable") or record.get("reply_failure"))
    ]
    rated = _rated_again([records[i] for i in stale], folder, column, base_model) if stale else []
    current = dict(zip(stale, rated, strict=True))
    return [
        updated(record, dict.fromkeys((column, "confidence"), current.get(i, record.get("confidence"))))
        for i, record in enumerate(records)
    ]


def _rated_again(records: list[Record], folder: Path, column: str, base_model: str | None) -> list[Any]:
    from conftuner_trl.hub.confident_model import ConfidentModel

    model = ConfidentModel(folder, 0, base_model=base_model, cache_dir=default_cache_dir())
    if column == "calibrated" and not model.rater.calibration:
        raise ConfTunerError(f"{folder} gives no `calibrated` for its present weights. Run `conftuner calibrate`.")

    def rate(some: list[Record], desc: str | None) -> list[Any]:
        replies = [without(record, "confidence", "calibrated", "sentences", "rating_failure") for record in some]
        return [record.get(column) for record in model.rate_records(replies, desc)]

    given: list[Any] = [record.get("confidence") for record in records]
    if None not in given and not any(record.get("rated_by") for record in records):
        checked: list[Any] = sample(records, _SPOT_CHECKS, seed=0)
        pairs = zip(checked, rate(checked, None), strict=True)
        if all(new is not None and abs(new - record["confidence"]) <= _TOLERANCE for record, new in pairs):
            return given
    logger.info(f"{len(records)} replies have no rating from {folder} as it is now, so they are rated.")
    return rate(records, "Rating")


def unseen(records: list[Record], folder: Path) -> tuple[list[Record], bool]:
    """The records that the model was not fitted on, and whether leaving the others out biases an audit."""
    fitted = fitted_rows(folder)
    kept = without_rows(records, [name for name, _ in fitted])
    if len(kept) < len(records):
        logger.info(f"{len(records) - len(kept)} rows are left out, since {folder} was fitted on them.")
    audit = [record for record in records if record.get("audit")]
    return kept, len(without_rows(audit, [name for name, is_volunteered in fitted if is_volunteered])) < len(audit)
