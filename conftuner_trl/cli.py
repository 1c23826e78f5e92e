"""The `conftuner` command. Each subcommand imports what it needs, so that the light ones start at once."""

import argparse
import json
import logging
import sys
from collections.abc import Sequence
from dataclasses import asdict, fields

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


def _read(args: argparse.Namespace, *required: str) -> list[Record]:
    columns = Columns(**{option.name: getattr(args, option.name) for option in fields(Columns)})
    return read_records(args.file, required, columns)


def _grade(args: argparse.Namespace) -> None:
    from .grading import get_grader, grade

    records = grade(_read(args, "references", "response"), get_grader(args.grader), args.confidence_scale)
    write_records(args.output, records)
    right, wrong, ungraded = ([record["correct"] for record in records].count(kind) for kind in (True, False, None))
    print(f"{right} right, {wrong} wrong and {ungraded} ungraded, written to {args.output}.")


def _score(args: argparse.Namespace) -> None:
    from .metrics import metrics_table, score

    metrics = score(_read(args, "confidence", "correct"))
    print(json.dumps(metrics) if args.json else metrics_table({"stated": metrics}))


def _threshold(args: argparse.Namespace) -> None:
    from .threshold import find_threshold

    result = find_threshold(_read(args, "confidence", "correct"), args.max_error, args.probability)
    print(json.dumps(asdict(result)) if args.json else result.explanation)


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

    for command in (score, threshold):
        command.add_argument("--json", action="store_true", help="print one JSON object")
    for command in (grade, score, threshold):
        command.add_argument("file")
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
