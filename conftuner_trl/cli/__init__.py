"""The `conftuner` command: a table of subcommands, each of which is imported only when it is asked for."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from conftuner_trl.outputs import as_private_as
from conftuner_trl.storage import default_cache_dir
from conftuner_trl.terminal import command_line
from conftuner_trl.wings import find

# By job, the module that has the commands, and what each does. For the command NAME, that module has a function
# `NAME_arguments(parser)`, and a function `NAME(args)` that may return an exit status.
_JOBS = {
    ("Train a model", "cli.training"): {
        "run": "answer, grade, train and evaluate, as a recipe says",
        "recipes": "list the bundled recipes, or print one to copy",
        "configs": "list the bundled accelerate configs, or print one to copy",
        "evaluate": "measure a tuned model on other questions, or in another form",
    },
    ("Use and ship it", "cli.shipping"): {
        "ask": "get a tuned model's answer and confidence",
        "predict": "answer and rate every row of a file",
        "calibrate": "refit `calibrated` on about 100 new labels, without training",
        "export": "merge an adapter into its base model, or convert it for an engine",
        "push": "upload a run's adapter and model card to the Hub",
    },
    ("Check a file of replies", "cli.files"): {
        "grade": "mark the replies in a file right or wrong",
        "score": "print the metrics of a file with confidences and grades",
        "report": "write an HTML report on one or more files, side by side",
    },
    ("Rate live traffic", "traffic.commands"): {
        "prepare": "write any log as plain rows, and say how it was read",
        "serve": "serve OpenAI's chat completions, with a rating on each reply",
        "sample": "pick replies of a log to label, as a spreadsheet",
        "threshold": "find the lowest confidence that is safe to accept",
        "monitor": "say whether the rater still holds on a log",
    },
    ("Reproduce the paper", "paper.commands"): {
        "self-correct": "take a vote on the answers that are doubtful",
        "cascade": "send the least confident answers to --strong_model",
        "tables": "turn runs into the paper's tables",
    },
}
_COMMANDS = {name: (module, purpose) for (_, module), named in _JOBS.items() for name, purpose in named.items()}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. An error that the user can put right is printed as one line."""
    words = list(sys.argv[1:] if argv is None else argv)
    name = _choose_command(words[:1])
    module, purpose = _COMMANDS[name]
    function = name.replace("-", "_")
    parser = argparse.ArgumentParser(f"conftuner {name}", description=purpose)
    parser.set_defaults(error_status=1)
    with command_line():  # the command's wing may be missing
        find(f"{module}:{function}_arguments", f"conftuner {name}")(parser)
    args, others = parser.parse_known_args(words[1:])
    if "recipe_keys" in args:
        args.recipe_keys = others
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")

    inputs = filter(
        None, [*(getattr(args, key, None) for key in ("file", "labels", "data")), *vars(args).get("files", ())]
    )
    places = [default_cache_dir(), *(getattr(args, key, None) for key in ("output", "save", "cache_dir"))]
    try:
        with command_line(args.error_status), as_private_as(inputs, [os.path.expanduser(p) for p in places if p]):
            return find(f"{module}:{function}")(args) or 0
    except SystemExit as stop:
        return int(stop.code or 0)


def _choose_command(words: Sequence[str]) -> str:
    sections = [
        "\n".join([f"{job}:", *(f"  {name:<14}{purpose}" for name, purpose in named.items())])
        for (job, _), named in _JOBS.items()
    ]
    parser = argparse.ArgumentParser(
        "conftuner",
        description="Tune a language model to state honest confidence.",
        epilog="\n\n".join(sections),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"conftuner-trl {version('conftuner-trl')}")
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="one of those below; each has a --help")
    return parser.parse_args(words).command
