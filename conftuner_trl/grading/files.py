"""Grade the replies in a file, and write the result as another."""

from collections.abc import Callable

from conftuner_trl.data.columns import Columns
from conftuner_trl.data.reading import Reading, read_file, read_rows
from conftuner_trl.data.writing import check_suffix, inputs_of, outputs_of, write_rows
from conftuner_trl.grading import describe_auto, get_grader, grade
from conftuner_trl.grading.judge import Judge
from conftuner_trl.models.roles import Roles
from conftuner_trl.outputs import check_outputs
from conftuner_trl.records import Record, has_reply, is_gradable, updated, without


def grade_file(
    file: str,
    output: str,
    grader: str,
    columns: Columns,
    roles: Roles,
    scale: str,
    show: Callable[[Reading], None] = lambda _: None,
) -> tuple[list[Record], str]:
    """The graded records, and which rules `auto` picked if that was the grader. `show` is told how it was read."""
    check_suffix(output)
    check_outputs("grade", outputs_of(output, columns), inputs_of(file, columns))
    reading = read_file(file, ["response"], columns)
    if grader != "judge" and not all("correct" in r or is_gradable(r) for r in reading.records.values()):
        reading = read_rows(reading.table, file, ["references", "response"], columns)
    show(reading)
    records = [record | {"response": record.get("response")} for record in reading.records.values()]
    graded = grade(records, chosen := get_grader(grader, roles, records), scale)
    if isinstance(chosen, Judge):  # a reply with neither a label nor references is judged by its own conversation
        unlabelled = [r for r in graded if r["correct"] is None and not is_gradable(r) and has_reply(r)]
        for record, verdict in zip(unlabelled, chosen.review(unlabelled), strict=True):
            record |= without(verdict, *(key for key, value in verdict.items() if value is None))
    # A grade that the file came with is kept beside a new one that differs.
    graded = [
        new if old.get("correct") in (None, new["correct"]) else updated(new, {"input_correct": old["correct"]})
        for old, new in zip(records, graded, strict=True)
    ]
    write_rows("grade", output, graded, reading)
    return graded, describe_auto(records) if grader == "auto" else ""
