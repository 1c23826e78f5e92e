"""The commands that grade and score a file of replies. They need no tuned model."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from conftuner_trl.cli.options import (
    add,
    add_columns,
    add_grader,
    columns_of,
    reading_of,
    roles_of,
    show,
)
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.outputs import writing
from conftuner_trl.prompting.scales import SCALES
from conftuner_trl.records import Record, counted, failures


def grade_arguments(parser: ArgumentParser) -> None:
    add(parser, "file", "--output")
    parser.add_argument("--confidence_scale", default="percent", choices=SCALES, help="the scale that was asked for")
    add_grader(parser)


def grade(args: Namespace) -> None:
    from conftuner_trl.grading.files import grade_file

    records, picked = grade_file(
        args.file, args.output, args.grader, columns_of(args), roles_of(args), args.confidence_scale, show
    )
    right, wrong, ungraded = ([record["correct"] for record in records].count(kind) for kind in (True, False, None))
    causes = f" Failed calls: {counted(failures(records))}." if failures(records) else ""
    if picked:
        print(f"auto grades {picked}.")
    print(f"{right} right, {wrong} wrong and {ungraded} ungraded, written to {args.output}.{causes}")
    if unclear := sum(record["correct"] is None and "answer_unclear" in record for record in records):
        print(f"No rule can tell which answer {unclear} of the replies gave. Label those, or use --grader judge.")


def _with_confidences(args: Namespace, file: str) -> list[Record]:
    """A graded file's records. Without a column of confidences, each is read from its reply."""
    from conftuner_trl.prompting.replies import parse_reply

    try:
        return list(reading_of(args, file, "confidence", "correct").records.values())
    except ConfTunerError as error:
        try:
            reading = reading_of(args, file, "response", "correct")
        except ConfTunerError:
            raise error from None
        records = list(reading.records.values())
        stated = [parse_reply(record["response"] or "").confidence for record in records]
        if "confidence" in reading.found or set(stated) == {None}:
            raise
        return [record | {"confidence": value} for record, value in zip(records, stated, strict=True)]


def score_arguments(parser: ArgumentParser) -> None:
    add(parser, "file", "--json")


def score(args: Namespace) -> None:
    from conftuner_trl.evaluation.formatting import metrics_table
    from conftuner_trl.evaluation.scores import score as score_records

    metrics = score_records(_with_confidences(args, args.file))
    print(json.dumps(metrics) if args.json else metrics_table({"stated": metrics}))


def report_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", help="the verdict is on the file named tuned, or else the first")
    parser.add_argument("--output", required=True, help="the HTML file to write")
    parser.add_argument("--by", nargs="+", default=[], help="columns to break the results down by")
    add_columns(parser)


def report(args: Namespace) -> None:
    from conftuner_trl.evaluation.report import write_report

    stems = [Path(file).stem for file in args.files]
    methods = {
        stem if stems.count(stem) == 1 else file: _with_confidences(args, file)
        for stem, file in zip(stems, args.files, strict=True)
    }
    with writing("report", [args.output], filter(None, [*args.files, args.labels])):
        write_report(args.output, {"": methods}, args.by)
    print(f"The report is in {args.output}.")
