"""The `conftuner` command. Each subcommand imports what it needs, so that the light ones start at once."""

import argparse
import json
import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, fields
from pathlib import Path

from .bundled import bundled, find
from .errors import ConfTunerError
from .generation.roles import Roles
from .records import Record, failures, write_records
from .scale import SCALES
from .tasks.columns import Columns, read_records

_JUDGE_KEYS = [key for key in fields(Roles) if not key.name.startswith(("answerer_", "strong_"))]


def _run(args: argparse.Namespace) -> None:
    path = find("recipes", args.recipe)

    from .pipeline import run
    from .recipe import load_recipe

    run(load_recipe(str(path), args.overrides))


def _evaluate(args: argparse.Namespace) -> None:
    from .pipeline import run
    from .saved_recipe import load_saved

    run(load_saved(args.model, args.overrides, "evaluation"))


def _self_correct(args: argparse.Namespace) -> None:
    from .saved_recipe import load_saved
    from .self_correction import self_correct

    self_correct(load_saved(args.model, args.overrides, "self-correction"), args.threshold)


def _cascade(args: argparse.Namespace) -> None:
    if args.question is not None and (args.threshold is None or args.budget is not None):
        raise ConfTunerError("A live question is routed by --threshold, such as 0.5, and takes no --budget.")

    from .ask import ConfidentModel
    from .cascade import ask_cascade, cascade
    from .saved_recipe import load_saved

    recipe = load_saved(args.model, args.overrides, "cascade")
    if args.question is None:
        cascade(recipe, args.budget, args.threshold)
        return
    small = ConfidentModel(args.model, max_new_tokens=recipe.run.max_new_tokens or 512)
    print(json.dumps(asdict(ask_cascade(small, recipe.run.open("strong"), args.question, args.threshold))))


def _export(args: argparse.Namespace) -> None:
    from .export import export
    from .metrics import figure

    found = export(args.model, Path(args.output), args.data, args.max_samples, args.dtype, args.base_model)
    print(
        f"The merged model is in {args.output}, in {found['dtype']}. Of {found['n']} questions, "
        f"{found['answers_changed']} got another answer. On the same answers, {found['confidences_changed']} "
        f"confidences changed; the mean shift is {figure(found['mean_shift'])}, and the largest "
        f"{figure(found['max_shift'])}."
    )


def _push(args: argparse.Namespace) -> None:
    from .hub import Destination, push
    from .run_folder import RunFolder

    saved = (RunFolder(args.folder).read() or {}).get("recipe", {})
    repo_id, private, revision, base = (
        saved.get(key) if getattr(args, key) is None else getattr(args, key)
        for key in ("hub_model_id", "hub_private_repo", "hub_revision", "hub_base_model")
    )
    folder = Path(args.folder)
    print(f"Uploaded to {push(folder, Destination(repo_id or folder.resolve().name, private, revision, base))}.")


def _tables(args: argparse.Namespace) -> None:
    from .tables import write_tables

    print(write_tables(args.runs, Path(args.output)), end="")


def _bundled(args: argparse.Namespace) -> None:
    print(
        find(args.kind, args.name).read_text(encoding="utf-8").rstrip() if args.name else "\n".join(bundled(args.kind))
    )


def _read(args: argparse.Namespace, file: str, *required: str) -> list[Record]:
    columns = Columns(**{option.name: getattr(args, option.name) for option in fields(Columns)})
    return read_records(file, required, columns)


def _grade(args: argparse.Namespace) -> None:
    from .grading import get_grader, grade

    grader = get_grader(args.grader, Roles(**{key.name: getattr(args, key.name) for key in _JUDGE_KEYS}))
    records = grade(_read(args, args.file, "references", "response"), grader, args.confidence_scale)
    write_records(args.output, records)
    right, wrong, ungraded = ([record["correct"] for record in records].count(kind) for kind in (True, False, None))
    causes = "".join(f" {count} {kind}." for kind, count in failures(records).items())
    print(f"{right} right, {wrong} wrong and {ungraded} ungraded, written to {args.output}.{causes}")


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

    model = ConfidentModel(args.model, args.threshold, args.max_new_tokens, args.base_model)
    result = model.ask(args.question, args.context)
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

    for name, kind in (("recipes", "recipes"), ("configs", "accelerate_configs")):
        listing = commands.add_parser(name, help=f"list the bundled {kind.replace('_', ' ')}, or print one to copy")
        listing.add_argument("name", nargs="?")
        listing.set_defaults(command=_bundled, kind=kind)

    grade = commands.add_parser("grade", help="mark the replies in a file right or wrong")
    grade.add_argument("--grader", default="auto", help="auto, match, number, yesno, judge, or file.py:function")
    grade.add_argument("--output", required=True, help="the JSON Lines file to write")
    grade.add_argument("--confidence_scale", default="percent", choices=SCALES, help="the scale that was asked for")
    for key in _JUDGE_KEYS:
        kind = str if key.default is None else type(key.default)
        grade.add_argument(f"--{key.name}", type=kind, default=key.default, help=key.metadata["help"])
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

    def with_recipe_keys(name: str, command: Callable[..., None], description: str) -> argparse.ArgumentParser:
        epilog = "Any key of a recipe may follow, such as --eval_data FILE or --output_dir FOLDER."
        added = commands.add_parser(name, help=description, epilog=epilog, allow_abbrev=False)
        added.add_argument("model", help="a run's output_dir, or its Hub id")
        added.set_defaults(command=command, takes_keys=True)
        return added

    with_recipe_keys("evaluate", _evaluate, "measure a tuned model on other questions, or in another form")
    revise = with_recipe_keys("self-correct", _self_correct, "revise the answers that the model is unsure of")
    revise.add_argument("--threshold", type=float, default=0.5, help="revise below this confidence")
    cascade = with_recipe_keys("cascade", _cascade, "send the least confident answers to --strong_model")
    cascade.add_argument("--budget", type=float, help="the largest share of questions to send, such as 0.3")
    cascade.add_argument("--threshold", type=float, help="send the answers below this confidence")
    cascade.add_argument("--question", help="route this one question, and print the result as JSON")

    export = commands.add_parser("export", help="merge an adapter into its base model, and measure the effect")
    export.add_argument("model", help="a run's output_dir, or its Hub id")
    export.add_argument("--output", required=True, help="the folder to write")
    export.add_argument("--data", help="a file of questions to measure on; by default, the run's evaluation")
    export.add_argument("--max_samples", type=int, default=200, help="how many questions to measure on")
    export.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="by default, that of training")
    export.set_defaults(command=_export)

    push = commands.add_parser("push", help="upload a run's adapter and model card to the Hub")
    push.add_argument("folder", help="a run's output_dir, whose recipe gives the defaults")
    push.add_argument("--hub_model_id", help="name or org/name")
    push.add_argument("--hub_private_repo", action="store_true", default=None, help="create it as private")
    push.add_argument("--hub_revision", help="the branch")
    push.add_argument("--hub_base_model", help="the Hub id of a base model that was loaded from a folder")
    push.set_defaults(command=_push)

    tables = commands.add_parser("tables", help="turn runs into the paper's tables")
    tables.add_argument("runs", nargs="+", help="the output_dir of each run or evaluation")
    tables.add_argument("--output", required=True, help="written as OUTPUT.md and OUTPUT.json")
    tables.set_defaults(command=_tables)

    for command in (ask, export):
        command.add_argument("--base_model", help="where the base model is, if not where it was in training")
    for command in (score, threshold, ask):
        command.add_argument("--json", action="store_true", help="print one JSON object")
    for command in (grade, score, threshold):
        command.add_argument("file")
    for command in (grade, score, threshold, report):
        for option in fields(Columns):
            command.add_argument(f"--{option.name}", help=option.metadata["help"])
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, others = parser.parse_known_args(argv)
    if "takes_keys" in args:
        args.overrides = others
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    logger = logging.getLogger(__package__)
    logger.setLevel(logging.INFO)
    logger.handlers = [logging.StreamHandler()]
    try:
        args.command(args)
    except (ConfTunerError, OSError) as error:
        print("Error:", *str(error).split(), file=sys.stderr)
        return 1
    return 0
