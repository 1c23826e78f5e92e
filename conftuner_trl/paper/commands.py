"""This wing's subcommands, which `conftuner_trl.cli` finds by name."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from conftuner_trl.cli.options import (
    add_saved_recipe,
)
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.outputs import as_private_as


def self_correct_arguments(parser: ArgumentParser) -> None:
    add_saved_recipe(parser)
    parser.add_argument(
        "--threshold", type=float, help="go on until an answer is this sure: 0.4, or 0.5 for a revision"
    )


def self_correct(args: Namespace) -> None:
    from conftuner_trl.paper.self_correction import self_correct as reconsider
    from conftuner_trl.run.saved_recipe import load_saved

    recipe = load_saved(args.model, args.recipe_keys, "self-correction")
    with as_private_as(recipe.run.files()):
        reconsider(recipe, args.threshold)


def cascade_arguments(parser: ArgumentParser) -> None:
    add_saved_recipe(parser)
    parser.add_argument("--budget", type=float, help="the largest share of questions to send, such as 0.3")
    parser.add_argument("--threshold", type=float, help="send the answers below this confidence")
    by = "what orders the answers: by default `calibrated`, if the adapter has it"
    parser.add_argument("--route_by", choices=["confidence", "calibrated"], help=by)
    parser.add_argument("--question", help="route this one question, and print the result as JSON")


def cascade(args: Namespace) -> None:
    if args.question is not None and (args.threshold is None or args.budget is not None):
        raise ConfTunerError("A live question is routed by --threshold, such as 0.5, and takes no --budget.")

    from conftuner_trl.hub.confident_model import ConfidentModel
    from conftuner_trl.paper.cascade import ask_cascade
    from conftuner_trl.paper.cascade import cascade as run_cascade
    from conftuner_trl.run.saved_recipe import load_saved

    recipe = load_saved(args.model, args.recipe_keys, "cascade")
    if args.question is None:
        with as_private_as(recipe.run.files()):
            run_cascade(recipe, args.budget, args.threshold, args.route_by)
        return
    small = ConfidentModel(args.model, max_new_tokens=recipe.run.max_new_tokens)
    routed = ask_cascade(small, recipe.run.open("strong"), args.question, args.threshold, args.route_by)
    print(json.dumps(asdict(routed)))


def tables_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", help="the output_dir of each run or evaluation")
    parser.add_argument("--output", required=True, help="written as OUTPUT.md and OUTPUT.json")


def tables(args: Namespace) -> None:
    from conftuner_trl.paper.tables import write_tables

    print(write_tables(args.runs, Path(args.output)), end="")
