"""The arguments that several commands take, and what they are turned into."""

import sys
from argparse import ArgumentParser, Namespace
from dataclasses import Field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from conftuner_trl.data.columns import Columns
from conftuner_trl.data.reading import Reading, read_file
from conftuner_trl.data.summary import summarise
from conftuner_trl.grading import RULE_NAMES
from conftuner_trl.models.roles import Roles

if TYPE_CHECKING:
    from conftuner_trl.hub.confident_model import ConfidentModel

MODEL = "a run's output_dir, or its Hub id"
_JUDGE_KEYS = [key for key in fields(Roles) if not key.name.startswith(("answerer_", "strong_"))]
_COLUMN_KEYS = [key for key in fields(Columns) if key.name != "user_template"]
_SHARED: dict[str, dict[str, Any]] = {
    "model": {"help": MODEL},
    "file": {},
    "--output": {"required": True, "help": "the file to write: .jsonl, .json, .csv, .tsv or .xlsx"},
    "--threshold": {"type": float, "help": "abstain below this, such as 0.8; by default, the saved one"},
    "--column": {"choices": ["confidence", "calibrated"], "help": "what the threshold is for"},
    "--tolerance": {"type": float, "help": "how far, in log-odds, an upstream's ratings may be off"},
    "--upstream": {"metavar": "URL", "help": "a llama.cpp or vLLM server that runs the model"},
    "--upstream_model": {"help": "the tuned model's name there, if it has several"},
    "--max_new_tokens": {"type": int, "help": "the longest reply; by default, as in training"},
    "--max_length": {"type": int, "help": "the most tokens in a row; by default, the model's window"},
    "--base_model": {"help": "where the base model is, if not where it was in training"},
    "--json": {"action": "store_true", "help": "print one JSON object"},
    "--last": {"type": int, "metavar": "N", "help": "look only at the log's last N rows"},
}
# The flags of a command that opens a model, and those of one that also abstains.
LOADING = ("--upstream", "--upstream_model", "--max_new_tokens", "--base_model")
RATING = (*LOADING, "--threshold", "--column", "--tolerance")


def add(parser: ArgumentParser, *names: str) -> None:
    """Add those of the shared arguments. A `file` comes with the flags that say how to read it."""
    for name in names:
        parser.add_argument(name, **_SHARED[name])
    if "file" in names:
        add_columns(parser)


def add_columns(parser: ArgumentParser) -> None:
    """Add the flags that say how to read a file."""
    _add_keys(parser, "how the file is read", _COLUMN_KEYS)


def add_grader(parser: ArgumentParser) -> None:
    """Add the choice of a grader, and where a judge is."""
    parser.add_argument("--grader", default="auto", help=f"{', '.join(RULE_NAMES)}, judge, or file.py:function")
    _add_keys(parser, "the judge", _JUDGE_KEYS)


def _add_keys(parser: ArgumentParser, title: str, keys: list[Field[Any]]) -> None:
    group = parser.add_argument_group(title)
    for key in keys:
        takes: Any = {"action": "store_true"} if key.type is bool else {"type": [*get_args(key.type), key.type][0]}
        group.add_argument(f"--{key.name}", default=key.default, help=key.metadata["help"], **takes)


def add_saved_recipe(parser: ArgumentParser) -> None:
    """Add a tuned model, after which any key of a recipe may follow. Those words become `recipe_keys`."""
    add(parser, "model")
    parser.epilog = "Any key of a recipe may follow, such as --eval_data FILE or --output_dir FOLDER."
    parser.allow_abbrev = False
    parser.set_defaults(recipe_keys=[])


def columns_of(args: Namespace) -> Columns:
    """How the arguments say to read the file."""
    return Columns(**{key.name: getattr(args, key.name) for key in _COLUMN_KEYS})


def roles_of(args: Namespace) -> Roles:
    """Where the arguments say that the judge and the cache are."""
    return Roles(**{key.name: getattr(args, key.name) for key in _JUDGE_KEYS})


def model_of(args: Namespace, cache_dir: Path | None = None) -> "ConfidentModel":
    """Open the model that the arguments name, and check any upstream."""
    from conftuner_trl.hub.confident_model import ConfidentModel

    options = args.threshold, args.max_new_tokens, args.base_model, args.column, cache_dir
    model = ConfidentModel(args.model, *options, args.upstream, args.upstream_model)
    if getattr(args, "max_length", None):
        model.max_length = min(args.max_length, model.max_length or args.max_length)
    if "tolerance" in args:
        model.check_upstream(args.tolerance)
    return model


def reading_of(args: Namespace, file: str, *required: str) -> Reading:
    """Read a file that needs those columns, and say what was skipped."""
    reading = read_file(file, required, columns_of(args))
    for line in (*reading.notes, *(f"Skipped {row['skip_reason']}" for row in reading.skipped())):
        print(line, file=sys.stderr)
    return reading


def show(reading: Reading) -> None:
    """Print how a file was read."""
    print(summarise(reading), flush=True)
