"""The `conftuner` command's arguments."""

import argparse
from collections.abc import Callable
from dataclasses import Field, fields
from typing import Any, get_args

from conftuner_trl.cli import commands
from conftuner_trl.experiment.keys import describe_keys
from conftuner_trl.grading import RULE_NAMES
from conftuner_trl.prompting.scales import SCALES
from conftuner_trl.serving.settings import KEY_VARIABLE, ServerSettings

_MONITOR_EXITS = "It exits with 0 if the promise holds, 1 for an alarm, 2 for bad input, and 3 if it can't tell."
_MODEL = "a run's output_dir, or its Hub id"


def _given_type(key: Field[Any]) -> Any:
    """The type of a key's value, where it is not None."""
    return next(iter(get_args(key.type)), key.type)


def _flag(word: str) -> bool:
    if word.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError("give true or false")
    return word.lower() == "true"


def build_parser() -> argparse.ArgumentParser:
    """Each subcommand sets `command` to the function that carries it out."""
    parser = argparse.ArgumentParser(prog="conftuner", description="Tune a language model to state honest confidence.")
    parser.set_defaults(error_status=1)
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = subcommands.add_parser(
        "run",
        help="answer, grade, train and evaluate, as a recipe says",
        epilog=describe_keys(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    run.add_argument("recipe", help="a YAML file, or a bundled recipe's name")
    run.add_argument("overrides", nargs=argparse.REMAINDER, help="--key value, for any key of a recipe")
    run.set_defaults(command=commands.run_recipe)

    for name, kind in (("recipes", "recipes"), ("configs", "accelerate_configs")):
        listing = subcommands.add_parser(name, help=f"list the bundled {kind.replace('_', ' ')}, or print one to copy")
        listing.add_argument("name", nargs="?")
        listing.set_defaults(command=commands.print_bundled, kind=kind)

    grade = subcommands.add_parser("grade", help="mark the replies in a file right or wrong")
    grade.add_argument("--output", required=True, help="the file to write: .jsonl, .json, .csv, .tsv or .xlsx")
    grade.add_argument("--confidence_scale", default="percent", choices=SCALES, help="the scale that was asked for")
    grade.set_defaults(command=commands.grade_file)

    prepare = subcommands.add_parser("prepare", help="write any log as plain rows, and say how it was read")
    prepare.add_argument("--output", required=True, help="the file to write: .jsonl, .json, .csv, .tsv or .xlsx")
    prepare.set_defaults(command=commands.prepare_file)

    score = subcommands.add_parser("score", help="print the metrics of a file with confidences and grades")
    score.set_defaults(command=commands.score_file)

    threshold = subcommands.add_parser("threshold", help="find the lowest confidence that is safe to accept")
    threshold.add_argument("--max_error", type=float, required=True, help="the error rate allowed, such as 0.1")
    threshold.add_argument("--probability", type=float, default=0.95, help="how sure the guarantee is")
    threshold.add_argument("--save", metavar="MODEL", help="store the threshold with the model in this folder")
    threshold.set_defaults(command=commands.print_threshold)

    report = subcommands.add_parser("report", help="write an HTML report on one or more files, side by side")
    report.add_argument("files", nargs="+", help="the verdict is on the file named tuned, or else the first")
    report.add_argument("--output", required=True, help="the HTML file to write")
    report.add_argument("--by", nargs="+", default=[], help="columns to break the results down by")
    report.set_defaults(command=commands.report_files)

    ask = subcommands.add_parser("ask", help="get a tuned model's answer and confidence")
    ask.add_argument("model", help=_MODEL)
    ask.add_argument("question")
    ask.add_argument("--context", help="text to show before the question")
    ask.add_argument("--response", help="a reply to rate, in place of the model's own")
    ask.add_argument("--vote", action="store_true", help="if the answer is doubtful, sample more and take a vote")
    ask.set_defaults(command=commands.ask_question)

    predict = subcommands.add_parser("predict", help="answer and rate every row of a file")
    predict.add_argument("model", help=_MODEL)
    predict.add_argument("--output", required=True, help="the file to write: .jsonl, .json, .csv, .tsv or .xlsx")
    predict.set_defaults(command=commands.predict_file)

    calibrate = subcommands.add_parser("calibrate", help="refit `calibrated` on about 100 new labels, without training")
    calibrate.add_argument("model", help=_MODEL)
    calibrate.add_argument("--output", required=True, help="the new folder to write")
    calibrate.set_defaults(command=commands.calibrate_model, threshold=0.0, column=None)

    serve = subcommands.add_parser(
        "serve",
        help="serve OpenAI's chat completions, with a rating on each reply",
        epilog=f"If {KEY_VARIABLE} is set, clients must send it as their API key.",
    )
    serve.add_argument("model", nargs="?", help=f"{_MODEL}; without one, it only logs the replies of --writer_url")
    serve.add_argument("--log", metavar="FILE", help="append each reply to this .jsonl file, to label and train on")
    for setting in fields(ServerSettings):
        described = setting.metadata["help"] + f" (default: {setting.default})" * bool(setting.default)
        reads: Any = {"action": "store_true"} if setting.type is bool else {"type": type(setting.default)}
        serve.add_argument(f"--{setting.name}", help=described, **reads)
    serve.set_defaults(command=commands.serve_model)

    sample = subcommands.add_parser("sample", help="pick replies of a log to label, as a spreadsheet")
    sample.add_argument("--size", type=int, required=True, help="how many")
    sample.add_argument("--output", required=True, help="the file to write: .xlsx, .csv, .tsv, .jsonl or .json")
    sample.add_argument("--seed", type=int, default=0)
    sample.add_argument(
        "--exclude", nargs="+", default=[], metavar="FILE", help="earlier samples, to draw none of again"
    )
    sample.set_defaults(command=commands.sample_log)

    monitor = subcommands.add_parser(
        "monitor", help="say whether the rater still holds on a log", epilog=_MONITOR_EXITS
    )
    monitor.add_argument("model", help="a run's output_dir")
    monitor.set_defaults(command=commands.monitor_log, error_status=2)
    for command in (sample, monitor):
        command.add_argument("--last", type=int, metavar="N", help="look only at the log's last N rows")

    def with_recipe_keys(name: str, command: Callable[..., None], description: str) -> argparse.ArgumentParser:
        epilog = "Any key of a recipe may follow, such as --eval_data FILE or --output_dir FOLDER."
        added = subcommands.add_parser(name, help=description, epilog=epilog, allow_abbrev=False)
        added.add_argument("model", help=_MODEL)
        added.set_defaults(command=command, takes_keys=True)
        return added

    with_recipe_keys(
        "evaluate", commands.evaluate_adapter, "measure a tuned model on other questions, or in another form"
    )
    revise = with_recipe_keys("self-correct", commands.revise_answers, "take a vote on the answers that are doubtful")
    revise.add_argument(
        "--threshold", type=float, help="go on until an answer is this sure: 0.4, or 0.5 for a revision"
    )
    cascade = with_recipe_keys("cascade", commands.route_answers, "send the least confident answers to --strong_model")
    cascade.add_argument("--budget", type=float, help="the largest share of questions to send, such as 0.3")
    cascade.add_argument("--threshold", type=float, help="send the answers below this confidence")
    cascade.add_argument(
        "--route_by",
        choices=["confidence", "calibrated"],
        help="what orders the answers: by default `calibrated`, if the adapter has it",
    )
    cascade.add_argument("--question", help="route this one question, and print the result as JSON")

    export = subcommands.add_parser("export", help="merge an adapter into its base model, or convert it for an engine")
    export.add_argument("model", help=_MODEL)
    export.add_argument("--output", required=True, help="the folder to write")
    export.add_argument("--engine", choices=["llama.cpp", "vllm"], help="write what this engine loads, and don't merge")
    export.add_argument("--llama_cpp", metavar="FOLDER", help="a clone of llama.cpp, for its converters")
    export.add_argument("--data", help="a file of questions to measure on; by default, the run's evaluation")
    export.add_argument("--max_samples", type=int, default=200, help="how many questions to measure on")
    export.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="by default, that of training")
    export.set_defaults(command=commands.export_model)

    push = subcommands.add_parser("push", help="upload a run's adapter and model card to the Hub")
    push.add_argument("folder", help="a run's output_dir, whose recipe gives the defaults")
    push.add_argument("--hub_model_id", help="name or org/name")
    push.add_argument("--hub_private_repo", type=_flag, nargs="?", const=True, help="false makes it public")
    push.add_argument("--hub_revision", help="the branch")
    push.add_argument("--hub_base_model", help="the Hub id of a base model that was loaded from a folder")
    push.set_defaults(command=commands.push_folder)

    tables = subcommands.add_parser("tables", help="turn runs into the paper's tables")
    tables.add_argument("runs", nargs="+", help="the output_dir of each run or evaluation")
    tables.add_argument("--output", required=True, help="written as OUTPUT.md and OUTPUT.json")
    tables.set_defaults(command=commands.print_tables)

    for command in (ask, predict, serve):
        command.add_argument(
            "--threshold", type=float, help="abstain below this, such as 0.8; by default, the saved one"
        )
        command.add_argument("--tolerance", type=float, help="how far, in log-odds, an upstream's ratings may be off")
    for command in (ask, predict, serve, threshold):
        command.add_argument("--column", choices=["confidence", "calibrated"], help="what the threshold is for")
    for command in (ask, predict, serve, calibrate):
        command.add_argument("--upstream", metavar="URL", help="a llama.cpp or vLLM server that runs the model")
        command.add_argument("--upstream_model", help="the tuned model's name there, if it has several")
        command.add_argument("--max_new_tokens", type=int, help="the longest reply; by default, as in training")
    for command in (ask, predict, serve, calibrate, export, threshold, monitor):
        command.add_argument("--base_model", help="where the base model is, if not where it was in training")
    for command in (score, threshold, ask, monitor):
        command.add_argument("--json", action="store_true", help="print one JSON object")
    for command in (prepare, grade, score, threshold, predict, calibrate, sample, monitor):
        command.add_argument("file")
    for command in (grade, predict, calibrate):
        command.add_argument("--grader", default="auto", help=f"{', '.join(RULE_NAMES)}, judge, or file.py:function")
        for key in commands.JUDGE_KEYS:
            command.add_argument(f"--{key.name}", type=_given_type(key), default=key.default, help=key.metadata["help"])
    for command in (prepare, grade, score, threshold, report, predict, calibrate, sample, monitor):
        for option in commands.COLUMN_KEYS:
            takes: Any = {"action": "store_true"} if option.type is bool else {"type": _given_type(option)}
            command.add_argument(f"--{option.name}", help=option.metadata["help"], **takes)
    for command in (predict, calibrate):
        command.add_argument("--max_length", type=int, help="the most tokens in a row; by default, the model's window")
    return parser
