"""What each subcommand does. Each imports what it needs, so that the light ones start at once."""

import argparse
import json
import shlex
import sys
from contextlib import suppress
from dataclasses import asdict, fields
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from conftuner_trl.bundled import bundled, find
from conftuner_trl.data.columns import Columns
from conftuner_trl.data.files import column_key
from conftuner_trl.data.reading import Reading, read_file
from conftuner_trl.data.summary import summarise
from conftuner_trl.data.writing import check_suffix
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.models.roles import Roles
from conftuner_trl.outputs import as_private_as, check_outputs, writing
from conftuner_trl.records import Record, counted, failures, has_reply, is_gradable
from conftuner_trl.serving.reply_log import ReplyLog
from conftuner_trl.serving.settings import ServerSettings
from conftuner_trl.storage import write_records

if TYPE_CHECKING:
    from conftuner_trl.workflows.ask import ConfidentModel

JUDGE_KEYS = [key for key in fields(Roles) if not key.name.startswith(("answerer_", "strong_"))]
COLUMN_KEYS = [key for key in fields(Columns) if key.name != "user_template"]


def run_recipe(args: argparse.Namespace) -> None:
    from conftuner_trl.experiment.recipe_file import check_files, read_settings

    settings = read_settings(args.recipe, args.overrides)
    check_files(settings)

    from conftuner_trl.experiment.recipe import parse_recipe
    from conftuner_trl.workflows.run import run

    run(parse_recipe(settings, args.recipe))


def evaluate_adapter(args: argparse.Namespace) -> None:
    from conftuner_trl.experiment.saved_recipe import load_saved
    from conftuner_trl.workflows.run import run

    run(load_saved(args.model, args.overrides, "evaluation"))


def revise_answers(args: argparse.Namespace) -> None:
    from conftuner_trl.experiment.saved_recipe import load_saved
    from conftuner_trl.workflows.self_correction import self_correct

    recipe = load_saved(args.model, args.overrides, "self-correction")
    with as_private_as(recipe.run.files()):
        self_correct(recipe, args.threshold)


def route_answers(args: argparse.Namespace) -> None:
    if args.question is not None and (args.threshold is None or args.budget is not None):
        raise ConfTunerError("A live question is routed by --threshold, such as 0.5, and takes no --budget.")

    from conftuner_trl.experiment.saved_recipe import load_saved
    from conftuner_trl.workflows.ask import ConfidentModel
    from conftuner_trl.workflows.cascade import ask_cascade, cascade

    recipe = load_saved(args.model, args.overrides, "cascade")
    if args.question is None:
        with as_private_as(recipe.run.files()):
            cascade(recipe, args.budget, args.threshold, args.route_by)
        return
    small = ConfidentModel(args.model, max_new_tokens=recipe.run.max_new_tokens)
    routed = ask_cascade(small, recipe.run.open("strong"), args.question, args.threshold, args.route_by)
    print(json.dumps(asdict(routed)))


def export_model(args: argparse.Namespace) -> None:
    if args.engine or args.llama_cpp:
        return export_for_engine(args)

    from conftuner_trl.metrics.formatting import figure
    from conftuner_trl.workflows.export import export

    found = export(args.model, Path(args.output), args.data, args.max_samples, args.dtype, args.base_model)
    print(
        f"The merged model is in {args.output}, in {found['dtype']}. Of {found['n']} questions, "
        f"{found['answers_changed']} got another answer. On the same answers, {found['confidences_changed']} "
        f"confidences changed; the mean shift is {figure(found['mean_shift'])}, and the largest "
        f"{figure(found['max_shift'])}."
    )


def export_for_engine(args: argparse.Namespace) -> None:
    if (args.engine == "llama.cpp") != bool(args.llama_cpp):
        raise ConfTunerError("--engine llama.cpp goes with --llama_cpp, the folder of a clone of llama.cpp.")
    if args.data or args.dtype:
        raise ConfTunerError("--data and --dtype are for merging, and don't go with --engine.")

    from conftuner_trl.workflows.engine_export import export_llama_cpp, export_vllm

    if args.llama_cpp:
        command = export_llama_cpp(args.model, Path(args.output), Path(args.llama_cpp), args.base_model)
    else:
        command = export_vllm(args.model, Path(args.output), args.base_model)
    print(f"The files are in {args.output}. Serve them with:\n\n  {command}")
    print(f"  conftuner serve {shlex.quote(args.model)} --upstream http://127.0.0.1:8080")


def serve_model(args: argparse.Namespace) -> None:
    settings = ServerSettings.of(**{option.name: getattr(args, option.name) for option in fields(ServerSettings)})
    if not (all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client")))):
        raise ConfTunerError("The server needs an extra. In your clone, run: pip install '.[serve]'")
    if not args.model and not (args.writer_url and args.log):
        raise ConfTunerError("Give a model to serve. Or, to log another API's replies, give --writer_url and --log.")
    settings.check_access()
    log = ReplyLog(Path(args.log)) if args.log else None

    from conftuner_trl.serving.app import serve

    with suppress(KeyboardInterrupt):
        serve(_model(args) if args.model else None, settings, log)


def sample_log(args: argparse.Namespace) -> None:
    from conftuner_trl.workflows.sample import sample_file

    picked = sample_file(args.file, args.output, args.size, _columns(args), args.last, args.seed, args.exclude)
    print(f"{picked} replies, drawn uniformly at random, are in {args.output}. Fill in `correct` for every one.")


def monitor_log(args: argparse.Namespace) -> int:
    from conftuner_trl.workflows.monitor import EXIT_STATUS, monitor

    found = monitor(args.model, args.file, _columns(args), args.last, args.base_model)
    print(json.dumps(found) if args.json else found["explanation"])
    return EXIT_STATUS[found["status"]]


def push_folder(args: argparse.Namespace) -> None:
    from conftuner_trl.artifacts.run_folder import RunFolder
    from conftuner_trl.artifacts.upload import Destination, push

    saved = (RunFolder(args.folder).read() or {}).get("recipe", {})
    repo_id, private, revision, base = (
        saved.get(key) if getattr(args, key) is None else getattr(args, key)
        for key in ("hub_model_id", "hub_private_repo", "hub_revision", "hub_base_model")
    )
    folder = Path(args.folder)
    print(f"Uploaded to {push(folder, Destination(repo_id or folder.resolve().name, private, revision, base))}.")


def print_tables(args: argparse.Namespace) -> None:
    from conftuner_trl.workflows.tables import write_tables

    print(write_tables(args.runs, Path(args.output)), end="")


def print_bundled(args: argparse.Namespace) -> None:
    print(
        find(args.kind, args.name).read_text(encoding="utf-8").rstrip() if args.name else "\n".join(bundled(args.kind))
    )


def _columns(args: argparse.Namespace) -> Columns:
    return Columns(**{option.name: getattr(args, option.name) for option in COLUMN_KEYS})


def _roles(args: argparse.Namespace) -> Roles:
    return Roles(**{key.name: getattr(args, key.name) for key in JUDGE_KEYS})


def _model(args: argparse.Namespace, cache_dir: Path | None = None) -> "ConfidentModel":
    from conftuner_trl.workflows.ask import ConfidentModel

    options = args.threshold, args.max_new_tokens, args.base_model, args.column, cache_dir
    model = ConfidentModel(args.model, *options, args.upstream, args.upstream_model)
    if getattr(args, "max_length", None):
        model.max_length = min(args.max_length, model.max_length or args.max_length)
    if "tolerance" in args:
        model.check_upstream(args.tolerance)
    return model


def _read(args: argparse.Namespace, file: str, *required: str) -> list[Record]:
    return list(_reading(args, file, *required).records.values())


def _reading(args: argparse.Namespace, file: str, *required: str) -> Reading:
    reading = read_file(file, required, _columns(args))
    for line in (*reading.notes, *(f"Skipped {row['skip_reason']}" for row in reading.skipped())):
        print(line, file=sys.stderr)
    return reading


def _show(reading: Reading) -> None:
    print(summarise(reading), flush=True)


def prepare_file(args: argparse.Namespace) -> None:
    from conftuner_trl.workflows.prepare import prepare_file

    _show(reading := prepare_file(args.file, args.output, _columns(args)))
    print(f"{len(reading.records)} plain rows are in {args.output}.")


def grade_file(args: argparse.Namespace) -> None:
    from conftuner_trl.workflows.grade import grade_file

    records, picked = grade_file(
        args.file, args.output, args.grader, _columns(args), _roles(args), args.confidence_scale, _show
    )
    right, wrong, ungraded = ([record["correct"] for record in records].count(kind) for kind in (True, False, None))
    causes = f" Failed calls: {counted(failures(records))}." if failures(records) else ""
    if picked:
        print(f"auto grades {picked}.")
    print(f"{right} right, {wrong} wrong and {ungraded} ungraded, written to {args.output}.{causes}")
    if unclear := sum(record["correct"] is None and "answer_unclear" in record for record in records):
        print(f"No rule can tell which answer {unclear} of the replies gave. Label those, or use --grader judge.")


def score_file(args: argparse.Namespace) -> None:
    from conftuner_trl.metrics.formatting import metrics_table
    from conftuner_trl.metrics.scores import score

    metrics = score(_read(args, args.file, "confidence", "correct"))
    print(json.dumps(metrics) if args.json else metrics_table({"stated": metrics}))


def print_threshold(args: argparse.Namespace) -> None:
    from conftuner_trl.metrics.threshold import find_threshold

    args.confidence_column = args.confidence_column or (None if args.column == "confidence" else args.column)
    reading = _reading(args, args.file, "confidence", "correct")
    if reading.skips_evidence():
        raise ConfTunerError("No promise can leave those rows out. Mend them, or leave their labels blank.")
    records = list(reading.records.values())
    if args.save:
        from conftuner_trl.artifacts.saved_threshold import COLUMNS, score_in
        from conftuner_trl.workflows.threshold import choose_and_save

        named = column_key(args.confidence_column or "confidence")
        column = score_in(args.file, records, named if named in COLUMNS else args.column or named)
        if args.column not in (None, column):
            raise ConfTunerError(f"The threshold was computed on {column}, so it can't be saved for {args.column}.")
        result = choose_and_save(records, args.save, column, args.max_error, args.probability, args.base_model)
    else:
        result = find_threshold(records, args.max_error, args.probability)
    print(json.dumps(asdict(result)) if args.json else result.explanation)
    if args.save and result.threshold is None:
        raise ConfTunerError(f"There is no threshold to save, so {args.save} is as it was.")
    if args.save:
        print(f"Saved with {args.save}: ask, predict and serve now apply it to `{column}`.", file=sys.stderr)


def report_files(args: argparse.Namespace) -> None:
    from conftuner_trl.artifacts.report import write_report

    stems = [Path(file).stem for file in args.files]
    methods = {
        stem if stems.count(stem) == 1 else file: _read(args, file, "confidence", "correct")
        for stem, file in zip(stems, args.files, strict=True)
    }
    with writing("report", [args.output], filter(None, [*args.files, args.labels])):
        write_report(args.output, {"": methods}, args.by)
    print(f"The report is in {args.output}.")


def ask_question(args: argparse.Namespace) -> None:
    from conftuner_trl.workflows.voting import ask_vote

    if args.vote and args.response is not None:
        raise ConfTunerError("--vote samples the model's own answers, so it can't go with --response.")
    model = _model(args)
    result = (
        ask_vote(model, args.question, args.context)
        if args.vote
        else model.ask(args.question, args.context, args.response)
    )
    if args.json:
        rare = ("sentences", "failure")
        print(json.dumps({key: value for key, value in asdict(result).items() if value is not None or key not in rare}))
    elif result.failure:
        print(f"No answer: {result.failure}.")
    else:
        if result.sentences is not None:
            from conftuner_trl.prompting.sentences import mark_doubtful

            print(
                mark_doubtful(result.response, asdict(result))
                + "\nThe reply is below the threshold." * result.abstained
            )
        else:
            print(
                "No answer: the confidence is below the threshold." if result.abstained else f"Answer: {result.answer}"
            )
        print("Confidence:", "none stated" if result.confidence is None else f"{result.confidence:.0%}")
        if result.calibrated is not None:
            print(f"Calibrated: {result.calibrated:.0%}")


def predict_file(args: argparse.Namespace) -> None:
    check_suffix(args.output)
    check_outputs("predict", [args.output], filter(None, [args.file, args.labels]))

    from conftuner_trl.workflows.predict import predict_file

    model = _model(args, _roles(args).cache())
    rated = predict_file(model, args.file, args.output, _columns(args), args.grader, _roles(args), _show)
    abstained = f" {sum(record['abstained'] for record in rated)} are below the threshold." * bool(model.threshold)
    failed = sum(not has_reply(record) for record in rated)
    unrated = f" {failed} more got no reply; see their reply_failure." * bool(failed)
    print(f"{len(rated) - failed} rows are rated in {args.output}.{abstained}{unrated}")


def calibrate_model(args: argparse.Namespace) -> None:
    from conftuner_trl.data.files import read_table
    from conftuner_trl.grading import get_grader
    from conftuner_trl.metrics.formatting import metrics_table
    from conftuner_trl.workflows.calibrate import calibrate

    table = read_table(Path(args.file), _columns(args).file_format())
    model = _model(args, _roles(args).cache())
    _show(reading := model.reading(table, _columns(args), args.file))
    records = [
        record for record in reading.records.values() if record.get("correct") is not None or is_gradable(record)
    ]
    figures = calibrate(model, records, get_grader(args.grader, _roles(args), records), Path(args.output))
    if skipped := reading.skipped():
        write_records(path := Path(args.output, "_records/skipped.jsonl"), skipped)
        print(f"{len(skipped)} skipped rows are in {path}, each with its reason.")
    print(metrics_table(figures))
    print(f"\nThe last row is out of fold. The new model is in {args.output}, with no threshold: choose one again.")
