"""Read a Parquet file."""

from pathlib import Path

import pyarrow.parquet

from conftuner_trl.data.files import FileFormat, Table, from_arrow
from conftuner_trl.errors import ConfTunerError


def read_parquet(path: Path, form: FileFormat) -> Table:
    """The rows of a Parquet file."""
    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowInvalid as error:
        raise ConfTunerError(f"{path} is not a whole Parquet file. Export it again.") from error
    return [(f"row {number}", from_arrow(row)) for number, row in enumerate(rows, 1)]
