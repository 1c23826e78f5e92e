"""`reference.json`: what the ratings and the rows looked like when a rater was measured, for `monitor` to compare."""

from collections.abc import Sequence
from pathlib import Path

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.metrics.drift import traits
from conftuner_trl.records import Record
from conftuner_trl.storage import read_json, read_own_records, write_json

FILE_NAME = "reference.json"
FORMAT_VERSION = 1
Reference = dict[str, list[float]]


def reference_of(rated: Sequence[Record], others: Sequence[Record] = ()) -> Reference:
    """From `rated` rows that the model was not trained on. The `others` add to the traits that need no rating."""
    found = traits(rated, "confidence") | traits(rated, "calibrated") | traits([*rated, *others], None)
    return {name: sorted(values) for name, values in found.items()}


def write_reference(folder: Path, reference: Reference) -> None:
    """Write the file into a model's folder."""
    write_json(folder / FILE_NAME, {"format_version": FORMAT_VERSION, "traits": reference})


def read_reference(folder: Path) -> Reference:
    """A run from before there was such a file has its own test rows instead. Empty if it has neither."""
    if not (folder / FILE_NAME).exists():
        return reference_of(
            [row for path in sorted(folder.glob("_records/**/tuned.jsonl")) for row in read_own_records(path)]
        )
    if (saved := read_json(folder / FILE_NAME))["format_version"] > FORMAT_VERSION:
        raise ConfTunerError(f"{folder} was written by a newer conftuner-trl. Upgrade to open it.")
    return saved["traits"]
