"""This wing's subcommands, which `conftuner_trl.cli` finds by name."""

import json
import shlex
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from dataclasses import asdict, fields, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from conftuner_trl.cli.options import MODEL, RATING, add, columns_of, model_of, reading_of, show
from conftuner_trl.data.files import column_key
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.traffic.serving.reply_log import ReplyLog
from conftuner_trl.traffic.serving.settings import KEY_VARIABLE, ServerSettings


def prepare_arguments(parser: ArgumentParser) -> None:
    add(parser, "file", "--output")


def prepare(args: Namespace) -> None:
    from conftuner_trl.traffic.logs.prepare import prepare_file

    show(reading := prepare_file(args.file, args.output, columns_of(args)))
    print(f"{len(reading.records)} plain rows are in {args.output}.")


def serve_arguments(parser: ArgumentParser) -> None:
    parser.epilog = f"If {KEY_VARIABLE} is set, clients must send it as their API key."
    parser.add_argument("model", nargs="?", help=f"{MODEL}; without one, it only logs the replies of --writer_url")
    parser.add_argument("--log", metavar="FILE", help="append each reply to this .jsonl file, to label and train on")
    for setting in fields(ServerSettings):
        described = setting.metadata["help"] + f" (default: {setting.default})" * bool(setting.default)
        reads: Any = {"action": "store_true"} if setting.type is bool else {"type": type(setting.default)}
        parser.add_argument(f"--{setting.name}", help=described, **reads)
    add(parser, *RATING)


def serve(args: Namespace) -> None:
    settings = ServerSettings.of(**{option.name: getattr(args, option.name) for option in fields(ServerSettings)})
    if not (all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client")))):
        raise ConfTunerError("The server needs an extra. In your clone, run: pip install '.[serve]'")
    if not args.model and not (args.writer_url and args.log):
        raise ConfTunerError("Give a model to serve. Or, to log another API's replies, give --writer_url and --log.")
    settings.check_access()
    log = ReplyLog(Path(args.log)) if args.log else None

    from conftuner_trl.traffic.serving import app

    with suppress(KeyboardInterrupt):
        app.serve(model_of(args) if args.model else None, settings, log)


def sample_arguments(parser: ArgumentParser) -> None:
    add(parser, "file", "--output", "--last")
    parser.add_argument("--size", type=int, required=True, help="how many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--exclude", nargs="+", default=[], metavar="FILE", help="earlier samples, not to draw again")


def sample(args: Namespace) -> None:
    from conftuner_trl.traffic.watch.sample import sample_file

    picked = sample_file(args.file, args.output, args.size, columns_of(args), args.last, args.seed, args.exclude)
    print(f"{picked} replies, drawn uniformly at random, are in {args.output}. Fill in `correct` for every one.")


def threshold_arguments(parser: ArgumentParser) -> None:
    add(parser, "file", "--column", "--base_model", "--json")
    parser.add_argument("--max_error", type=float, required=True, help="the error rate allowed, such as 0.1")
    parser.add_argument("--probability", type=float, default=0.95, help="how sure the guarantee is")
    parser.add_argument("--save", metavar="MODEL", help="store the threshold with the model in this folder")


def threshold(args: Namespace) -> None:
    from conftuner_trl.traffic.logs.gaps import gap_among
    from conftuner_trl.traffic.watch.guarantee import find_threshold

    args.confidence_column = args.confidence_column or (None if args.column == "confidence" else args.column)
    reading = reading_of(args, args.file, "confidence", "correct")
    if reading.skips_evidence():
        raise ConfTunerError("No promise can leave those rows out. Mend them, or leave their labels blank.")
    records = list(reading.records.values())
    if args.save:
        from conftuner_trl.hub.saved_threshold import COLUMNS, score_in
        from conftuner_trl.traffic.watch.threshold import choose_and_save

        named = column_key(args.confidence_column or "confidence")
        column = score_in(args.file, records, named if named in COLUMNS else args.column or named)
        if args.column not in (None, column):
            raise ConfTunerError(f"The threshold was computed on {column}, so it can't be saved for {args.column}.")
        result = choose_and_save(records, args.save, column, args.max_error, args.probability, args.base_model)
    else:
        result = find_threshold(records, args.max_error, args.probability)
    result = replace(result, explanation=f"{result.explanation} {gap_among(records)}".strip())
    print(json.dumps(asdict(result)) if args.json else result.explanation)
    if args.save and result.threshold is None:
        raise ConfTunerError(f"There is no threshold to save, so {args.save} is as it was.")
    if args.save:
        print(f"Saved with {args.save}: ask, predict and serve now apply it to `{column}`.", file=sys.stderr)


def monitor_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "It exits with 0 if the promise holds, 1 for an alarm, 2 for bad input, and 3 if it can't tell."
    parser.add_argument("model", help="a run's output_dir")
    add(parser, "file", "--last", "--base_model", "--json")
    parser.set_defaults(error_status=2)


def monitor(args: Namespace) -> int:
    from conftuner_trl.traffic.watch.monitor import EXIT_STATUS
    from conftuner_trl.traffic.watch.monitor import monitor as monitor_log

    found = monitor_log(args.model, args.file, columns_of(args), args.last, args.base_model)
    print(json.dumps(found) if args.json else found["explanation"])
    return EXIT_STATUS[found["status"]]


def export_for_engine(args: Namespace) -> None:
    if (args.engine == "llama.cpp") != bool(args.llama_cpp):
        raise ConfTunerError("--engine llama.cpp goes with --llama_cpp, the folder of a clone of llama.cpp.")

    from conftuner_trl.traffic.serving.engine_export import export_llama_cpp, export_vllm

    if args.llama_cpp:
        command = export_llama_cpp(args.model, Path(args.output), Path(args.llama_cpp), args.base_model)
    else:
        command = export_vllm(args.model, Path(args.output), args.base_model)
    print(f"The files are in {args.output}. Serve them with:\n\n  {command}")
    print(f"  conftuner serve {shlex.quote(args.model)} --upstream http://127.0.0.1:8080")
