"""The `conftuner` command. Each subcommand imports what it needs, so that the light ones start at once."""

import argparse
import json
import logging
import sys
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path

from .bundled import bundled_recipes, find_recipe
from .errors import ConfTunerError
from .records import Record, write_records
from .scale import SCALES
from .tasks.columns import Columns, read_records


def _run(args: argparse.Namespace) -> None:
    path = find_recipe(args.recipe)

    from .pipeline import run
    from .recipe import load_recipe

    run(load_recipe(str(path), args.overrides))


def _recipes(args: argparse.Namespace) -> None:
    print(find_recipe(args.name).read_text(encoding="utf-8").rstrip() if args.name else "\n".join(bundled_recipes()))


def _read(args: argparse.Namespace, file: str, *required: str) -> list[Record]:
    columns = Columns(**{option.name: getattr(args, option.name) for option in fields(Columns)})
    return read_records(file, required, columns)


def _grade(args: argparse.Namespace) -> None:
    from .grading import get_grader, grade

    records = grade(_read(args, args.file, "references", "response"), get_grader(args.grader), args.confidence_scale)
    write_records(args.output, records)
    right, wrong, ungraded = ([record["correct"] for record in records].count(kind) for kind in (True, False, None))
    print(f"{right} right, {wrong} wrong and {ungraded} ungraded, written to {args.output}.")


def _score(args: argparse.Namespace) -> None:
    from .metrics import metrics_table, score

    metrics = score(_read(args, args.file, "confidence", "correct"))
    print(json.dumps(metrics) if args.json else metrics_table({"stated": metrics}))


def _threshold(args: argparse.Namespace) -> None:
    from .threshold import find_threshold

    result = find_threshold(_read(args, args.file, "confidence", "correct"), args.max_error, args.probability)
    print(json.dumps(asdict(result)) if args.json else result.explanation)


def _report(args: argparse.Namespace) -> None:
    from .report import write_report

    stems = [Path(file).stem for file in args.files]
    methods = {
        stem if stems.count(stem) == 1 else file: _read(args, file, "confidence", "correct")
        for stem, file in zip(stems, args.files, strict=True)
    }
    write_report(args.output, {"": methods}, args.by)
    print(f"The report is in {args.output}.")


def _ask(args: argparse.Namespace) -> None:
    from .ask import ConfidentModel

    result = ConfidentModel(args.model, args.threshold, args.max_new_tokens).ask(args.question, args.context)
    if args.json:
        print(json.dumps(asdict(result)))
    else:
        print("No answer: the confidence is below the threshold." if result.abstained else f"Answer: {result.answer}")
        print("Confidence:", "none stated" if result.confidence is None else f"{result.confidence:.0%}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="conftuner", description="Tune a language model to state honest confidence.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser("run", help="answer, grade, train and evaluate, as a recipe says")
    run.add_argument("recipe", help="a YAML file, or a bundled recipe's name")
    run.add_argument("overrides", nargs=argparse.REMAINDER, help="--key value, for any key of a recipe")
    run.set_defaults(command=_run)

    recipes = commands.add_parser("recipes", help="list the bundled recipes, or print one to copy")
    recipes.add_argument("name", nargs="?")
    recipes.set_defaults(command=_recipes)

    grade = commands.add_parser("grade", help="mark the replies in a file right or wrong")
    grade.add_argument("--grader", default="auto", help="auto, match, number, yesno, or file.py:function")
    grade.add_argument("--output", required=True, help="the JSON Lines file to write")
    grade.add_argument("--confidence_scale", default="percent", choices=SCALES, help="the scale that was asked for")
    grade.set_defaults(command=_grade)

    score = commands.add_parser("score", help="print the metrics of a file with confidences and grades")
    score.set_defaults(command=_score)

    threshold = commands.add_parser("threshold", help="find the lowest confidence that is safe to accept")
    threshold.add_argument("--max_error", type=float, required=True, help="the error rate allowed, such as 0.1")
    threshold.add_argument("--probability", type=float, default=0.95, help="how sure the guarantee is")
    threshold.set_defaults(command=_threshold)

    report = commands.add_parser("report", help="write an HTML report on one or more files, side by side")
    report.add_argument("files", nargs="+", help="the verdict is on the file named tuned, or else the first")
    report.add_argument("--output", required=True, help="the HTML file to write")
    report.add_argument("--by", nargs="+", default=[], help="columns to break the results down by")
    report.set_defaults(command=_report)

    ask = commands.add_parser("ask", help="get a tuned model's answer and confidence")
    ask.add_argument("model", help="a run's output_dir, or its Hub id")
    ask.add_argument("question")
    ask.add_argument("--context", help="text to show before the question")
    ask.add_argument("--threshold", type=float, help="abstain below this confidence, such as 0.8")
    ask.add_argument("--max_new_tokens", type=int, default=512, help="the longest reply")
    ask.set_defaults(command=_ask)

    for command in (score, threshold, ask):
        command.add_argument("--json", action="store_true", help="print one JSON object")
    for command in (grade, score, threshold):
        command.add_argument("file")
    for command in (grade, score, threshold, report):
        for option in fields(Columns):
            command.add_argument(f"--{option.name}", help=option.metadata["help"])
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    logger = logging.getLogger(__package__)
    logger.setLevel(logging.INFO)
    logger.handlers = [logging.StreamHandler()]
    try:
        args.command(args)
    except (ConfTunerError, OSError) as error:
        print("Error:", *str(error).split(), file=sys.stderr)
        return 1
    return 0
