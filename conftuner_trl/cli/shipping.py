"""The commands that use a tuned model, and that ship it."""

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import asdict
from pathlib import Path

from conftuner_trl.cli.options import (
    LOADING,
    RATING,
    add,
    add_grader,
    columns_of,
    model_of,
    roles_of,
    show,
)
from conftuner_trl.data.writing import check_suffix
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.outputs import check_outputs
from conftuner_trl.records import has_reply, is_gradable
from conftuner_trl.storage import write_records
from conftuner_trl.wings import find


def ask_arguments(parser: ArgumentParser) -> None:
    add(parser, "model", *RATING, "--json")
    parser.add_argument("question")
    parser.add_argument("--context", help="text to show before the question")
    parser.add_argument("--response", help="a reply to rate, in place of the model's own")
    parser.add_argument("--vote", action="store_true", help="if the answer is doubtful, sample more and take a vote")


def ask(args: Namespace) -> None:
    if args.vote and args.response is not None:
        raise ConfTunerError("--vote samples the model's own answers, so it can't go with --response.")
    model = model_of(args)
    result = (
        find("paper.voting:ask_vote", "--vote")(model, args.question, args.context)
        if args.vote
        else model.ask(args.question, args.context, args.response)
    )
    if args.json:
        rare = ("sentences", "failure")
        print(json.dumps({key: value for key, value in asdict(result).items() if value is not None or key not in rare}))
    elif result.failure:
        print(f"No answer: {result.failure}.")
    elif args.response is None and not result.abstained and model.rater.is_small_talk({"response": result.response}):
        print(result.response)
    else:
        if result.sentences is not None:
            marked = find("traffic.verifier.sentences:mark_doubtful")(result.response, asdict(result))
            print(marked + "\nThe reply is below the threshold." * result.abstained)
        else:
            print(
                "No answer: the confidence is below the threshold." if result.abstained else f"Answer: {result.answer}"
            )
        print("Confidence:", "none stated" if result.confidence is None else f"{result.confidence:.0%}")
        if result.calibrated is not None:
            print(f"Calibrated: {result.calibrated:.0%}")


def predict_arguments(parser: ArgumentParser) -> None:
    add(parser, "model", "file", "--output", *RATING, "--max_length")
    add_grader(parser)


def predict(args: Namespace) -> None:
    check_suffix(args.output)
    check_outputs("predict", [args.output], filter(None, [args.file, args.labels]))

    from conftuner_trl.hub.predict import predict_file

    model = model_of(args, roles_of(args).cache())
    rated = predict_file(model, args.file, args.output, columns_of(args), args.grader, roles_of(args), show)
    abstained = f" {sum(record['abstained'] for record in rated)} are below the threshold." * bool(model.threshold)
    failed = sum(not has_reply(record) for record in rated)
    unrated = f" {failed} more got no reply; see their reply_failure." * bool(failed)
    print(f"{len(rated) - failed} rows are rated in {args.output}.{abstained}{unrated}")


def calibrate_arguments(parser: ArgumentParser) -> None:
    add(parser, "model", "file", *LOADING, "--max_length")
    parser.add_argument("--output", required=True, help="the new folder to write")
    add_grader(parser)
    parser.set_defaults(threshold=0.0, column=None)


def calibrate(args: Namespace) -> None:
    from conftuner_trl.data.files import read_table
    from conftuner_trl.evaluation.formatting import metrics_table
    from conftuner_trl.grading import get_grader
    from conftuner_trl.hub.calibrate import recalibrate

    table = read_table(Path(args.file), columns_of(args).file_format())
    model = model_of(args, roles_of(args).cache())
    show(reading := model.reading(table, columns_of(args), args.file))
    records = [
        record for record in reading.records.values() if record.get("correct") is not None or is_gradable(record)
    ]
    figures = recalibrate(model, records, get_grader(args.grader, roles_of(args), records), Path(args.output))
    if skipped := reading.skipped():
        write_records(path := Path(args.output, "_records/skipped.jsonl"), skipped)
        print(f"{len(skipped)} skipped rows are in {path}, each with its reason.")
    print(metrics_table(figures))
    print(f"\nThe last row is out of fold. The new model is in {args.output}, with no threshold: choose one again.")


def export_arguments(parser: ArgumentParser) -> None:
    add(parser, "model", "--base_model")
    parser.add_argument("--output", required=True, help="the folder to write")
    parser.add_argument("--engine", choices=["llama.cpp", "ollama", "vllm"], help="write what this engine loads")
    parser.add_argument("--llama_cpp", metavar="FOLDER", help="a clone of llama.cpp, for its converters")
    parser.add_argument("--data", help="a file of questions to measure on; by default, the run's evaluation")
    parser.add_argument("--max_samples", type=int, default=200, help="how many questions to measure on")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="by default, that of training")


def export(args: Namespace) -> None:
    if args.engine and (args.data or args.dtype):
        raise ConfTunerError("--data and --dtype are for a plain merge, and don't go with --engine.")
    if args.engine == "ollama":
        from conftuner_trl.hub.ollama import export_ollama

        llama_cpp = Path(args.llama_cpp) if args.llama_cpp else None
        commands = export_ollama(args.model, Path(args.output), llama_cpp, args.base_model)
        return print(f"The files are in {args.output}. Serve them with:\n\n  {commands}")
    if args.engine or args.llama_cpp:
        return find("traffic.commands:export_for_engine", "--engine")(args)

    from conftuner_trl.evaluation.formatting import figure
    from conftuner_trl.hub.export import export_merged

    found = export_merged(args.model, Path(args.output), args.data, args.max_samples, args.dtype, args.base_model)
    print(
        f"The merged model is in {args.output}, in {found['dtype']}. Of {found['n']} questions, "
        f"{found['answers_changed']} got another answer. On the same answers, {found['confidences_changed']} "
        f"confidences changed; the mean shift is {figure(found['mean_shift'])}, and the largest "
        f"{figure(found['max_shift'])}."
    )


def push_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", help="a run's output_dir, whose recipe gives the defaults")
    parser.add_argument("--hub_model_id", help="name or org/name")
    parser.add_argument("--hub_private_repo", type=_flag, nargs="?", const=True, help="false makes it public")
    parser.add_argument("--hub_revision", help="the branch")
    parser.add_argument("--hub_base_model", help="the Hub id of a base model that was loaded from a folder")


def push(args: Namespace) -> None:
    from conftuner_trl.hub.run_folder import RunFolder
    from conftuner_trl.hub.upload import Destination

    saved = (RunFolder(args.folder).read() or {}).get("recipe", {})
    repo_id, private, revision, base = (
        saved.get(key) if getattr(args, key) is None else getattr(args, key)
        for key in ("hub_model_id", "hub_private_repo", "hub_revision", "hub_base_model")
    )
    folder = Path(args.folder)
    print(f"Uploaded to {Destination(repo_id or folder.resolve().name, private, revision, base).upload(folder)}.")


def _flag(word: str) -> bool:
    if word.lower() not in ("true", "false"):
        raise ArgumentTypeError("give true or false")
    return word.lower() == "true"
