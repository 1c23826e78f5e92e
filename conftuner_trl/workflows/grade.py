"""Grade the replies in a file, and write the result as another."""

from pathlib import Path

from conftuner_trl.data.columns import Columns
from conftuner_trl.data.files import read_table
from conftuner_trl.data.reading import to_records
from conftuner_trl.data.writing import check_suffix, write_table
from conftuner_trl.grading import describe_auto, get_grader, grade
from conftuner_trl.models.roles import Roles
from conftuner_trl.outputs import check_outputs, writing
from conftuner_trl.records import Record, is_gradable, updated


def grade_file(
    file: str, output: str, grader: str, columns: Columns, roles: Roles, scale: str
) -> tuple[list[Record], str]:
    """The graded records, and which rules `auto` picked if that was the grader."""
    check_suffix(output)
    check_outputs("grade", [output], [file])
    table = read_table(Path(file), columns.file_format())
    records = to_records(table, file, ["response"], columns)
    if not all("correct" in record or is_gradable(record) for record in records):
        records = to_records(table, file, ["references", "response"], columns)
    records = [record | {"response": record.get("response")} for record in records]
    graded = grade(records, get_grader(grader, roles, records), scale)
    # A grade that the file came with is kept beside a new one that differs.
    graded = [
        new if old.get("correct") in (None, new["correct"]) else updated(new, {"input_correct": old["correct"]})
        for old, new in zip(records, graded, strict=True)
    ]
    with writing("grade", [output], [file]):
        write_table(output, graded)
    return graded, describe_auto(records) if grader == "auto" else ""
