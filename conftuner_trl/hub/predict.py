"""Answer and rate a whole file."""

from collections.abc import Callable, Sequence
from pathlib import Path

from conftuner_trl.data.columns import Columns
from conftuner_trl.data.files import read_table
from conftuner_trl.data.reading import Reading
from conftuner_trl.data.writing import inputs_of, write_table
from conftuner_trl.grading import Grader, get_grader
from conftuner_trl.hub.confident_model import ConfidentModel
from conftuner_trl.models.roles import Roles
from conftuner_trl.outputs import writing
from conftuner_trl.records import Record


def predict_file(
    model: ConfidentModel,
    file: str,
    output: str,
    columns: Columns,
    grader: str = "auto",
    roles: Roles | None = None,
    show: Callable[[Reading], None] = lambda _: None,
) -> Sequence[Record]:
    """Write the file's rows with their replies and ratings, and a grade where a row says what is right.

    `show` is told how the file was read, before any row is rated.
    """
    reading = model.reading(read_table(Path(file), columns.file_format()), columns, file)
    show(reading)
    records = list(reading.records.values())
    grade: Grader = get_grader(grader, roles, records)
    rated = model.grade(model.rate_records(records, Path(file).name), grade)
    with writing("predict", [output], inputs_of(file, columns)):
        write_table(output, model.with_ratings(reading, rated))
    return rated
