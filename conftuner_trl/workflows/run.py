"""A whole run: answer, grade, train, evaluate, upload."""

import json
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from accelerate import PartialState

from conftuner_trl.artifacts.card import write_card
from conftuner_trl.artifacts.reference import write_reference
from conftuner_trl.artifacts.report import write_report
from conftuner_trl.artifacts.run_folder import RunFolder
from conftuner_trl.artifacts.upload import Destination, push
from conftuner_trl.artifacts.verdict import UNCHECKED
from conftuner_trl.data.summary import summarise
from conftuner_trl.distributed import print_main, run_on_main
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.experiment.evaluation import RecordsByMethod, starting_replies
from conftuner_trl.experiment.experiment import Experiment
from conftuner_trl.experiment.recipe import Recipe, parse_recipe
from conftuner_trl.methods import get_method
from conftuner_trl.methods.base import Answers, Method
from conftuner_trl.metrics.diagnosis import check_enough_graded, check_labels_differ, result_warnings, training_warnings
from conftuner_trl.metrics.drift import Traffic
from conftuner_trl.metrics.formatting import metrics_table, set_title, summary_table
from conftuner_trl.metrics.overview import Results, overall_verdict, task_means
from conftuner_trl.metrics.scores import score
from conftuner_trl.outputs import as_private_as
from conftuner_trl.records import TRANSIENT, Record, counted, failures, has_label, labelled
from conftuner_trl.storage import read_json, read_own_records, write_json, write_records


def run(recipe: Recipe) -> Results:
    """Run a recipe, or what is left of it. Returns the metrics by evaluation set and method."""
    folder = RunFolder(str(recipe.training.output_dir))
    if not recipe.run.overwrite_output_dir and (kept := run_on_main(folder.unrecorded_settings)):
        print_main(f"The run in {folder.path} is from an earlier release, and keeps its settings: {json.dumps(kept)}.")
        recipe = parse_recipe(recipe.given | kept, folder.path.name)
    method = get_method(recipe.run.method)
    trains = method.trains and not recipe.run.adapter
    if recipe.training.push_to_hub and not trains:
        raise ConfTunerError("This job trains no adapter to upload. Remove push_to_hub, or use `conftuner push`.")
    inputs = [*recipe.run.files(), *filter(None, [recipe.training.chat_template_path])]
    with as_private_as(inputs):  # `datasets` copies the rows that it reads into a cache of its own
        experiment = Experiment(recipe, trains, method.samples)
    destination = Destination.of(recipe.training, recipe.run.hub_base_model) if recipe.training.push_to_hub else None
    if destination:
        run_on_main(destination.check)
    if trains:
        method.prepare(experiment)

    with as_private_as(inputs, [folder.path, recipe.run.cache()]), ExitStack() as held:
        run_on_main(lambda: held.enter_context(folder.locked()))
        manifest = partial(_manifest, experiment, method)
        folder, stage = run_on_main(lambda: folder.open(manifest(), recipe.run.overwrite_output_dir, inputs))
        if stage == "finished":
            print_main(f"{folder.path} already holds this run, finished. To run it again, add --overwrite_output_dir.")
        else:
            if stage != "new":
                print_main(f"Resuming the run in {folder.path}.")
            with _writing_to(folder, recipe):
                _run_stages(experiment, method, folder, train=trains and stage != "trained")
            folder = run_on_main(folder.put_in_place)

    results: Results = run_on_main(lambda: read_json(folder.path / "metrics.json"))
    for name, methods in results.items():
        print_main(f"\n{set_title(name, methods)}\n{metrics_table(methods)}")
        for warning in result_warnings(methods):
            print_main(f"Warning: {warning}")
    if means := task_means(results):
        print_main(f"\n{summary_table(means)}\n{overall_verdict(results)}")
    print_main(f"\n{'The adapter, ' if trains else ''}metrics.json and report.html are in {folder.path}.")
    if destination:
        print_main(f"Uploaded to {run_on_main(lambda: push(folder.path, destination))}.")
    return results


@contextmanager
def _writing_to(folder: RunFolder, recipe: Recipe) -> Iterator[None]:
    """Have the trainers save into the folder, which for a replacement is not yet the recipe's `output_dir`."""
    given, recipe.training.output_dir = recipe.training.output_dir, str(folder.path)
    try:
        yield
    finally:
        recipe.training.output_dir = given


def _manifest(experiment: Experiment, method: Method) -> dict[str, Any]:
    """What run.json records."""
    recipe, state = experiment.recipe, PartialState()
    samples, replies = method.cost(experiment)
    return {
        "recipe": recipe.given,
        "method": {"name": recipe.run.method, "training_samples_each": samples, "replies_per_question": replies},
        "fingerprints": experiment.fingerprints(),
        "seed": recipe.training.seed,
        "launch": {"type": state.distributed_type.value, "processes": state.num_processes, "device": state.device.type},
        "tasks": {split.name: split.task_name for split in experiment.evaluation},
        "resolved_recipe": recipe.resolved(),
    }


def _run_stages(experiment: Experiment, method: Method, folder: RunFolder, train: bool) -> None:
    for reading in experiment.readings:
        print_main(summarise(reading))
    if skipped := [row for reading in experiment.readings for row in reading.skipped()]:
        run_on_main(lambda: write_records(folder.records_path("skipped"), skipped))
        print_main(f"{len(skipped)} skipped rows are in {folder.records_path('skipped')}, each with its reason.")
    for split in experiment.train + experiment.evaluation:
        if split.auto_rules:
            print_main(f"{split.name}: auto grades {split.auto_rules}.")
    if train and not run_on_main(folder.has_training):
        method.try_out(experiment)
    answers = _training_answers(experiment, folder)
    replies = [record for records in answers for record in records] or experiment.earlier_replies
    graded = labelled(replies)
    if train and graded and not method.samples:
        check_labels_differ(graded)
    # A verifier's rivals learn from what it does, and never from the labels that score it.
    taught = graded or experiment.spec.made_up(replies, experiment.recipe.training.made_up_share)
    p_true = experiment.recipe.run.p_true
    untuned = {split.name: experiment.evaluator.untuned(split, taught, p_true) for split in experiment.evaluation}
    if train:
        unlabelled = [experiment.evaluator.starting_answers(s, f"{s.name}, unlabelled") for s in experiment.unlabelled]
        run_on_main(folder.check_no_file_was_added)
        started = time.monotonic()
        method.train(experiment, Answers(answers, list(map(starting_replies, untuned.values())), unlabelled), folder)
        questions = sum(len(split.records) for split in experiment.train)
        cost = {"seconds": round(time.monotonic() - started, 1), "questions": questions}
        run_on_main(lambda: folder.reach("trained", training=cost))
    results = method.evaluate(experiment, untuned)
    run_on_main(folder.check_no_file_was_added)
    # The model is used under the prompt that is saved with it, so the sets that had that one stand for its traffic.
    alike = [split.name for split in experiment.evaluation if split.prompt == experiment.spec.prompt] or list(results)
    if rated := [record for name in alike for record in results[name].get("tuned", ())]:
        unrated = (graded or replies) if experiment.spec.keeps_replies and experiment.train else ()
        run_on_main(lambda: write_reference(folder.path, Traffic.of(rated, unrated)))
    run_on_main(lambda: _save_results(folder, results, _about(experiment, graded), bool(experiment.peft_config)))


def _training_answers(experiment: Experiment, folder: RunFolder) -> list[list[Record]]:
    """For each training set. Once training has begun they are read back, so that a resumed run has the same."""
    path = folder.records_path("train")
    if not experiment.train:
        return []
    if run_on_main(lambda: path.exists() and folder.has_training()):
        stored = iter(run_on_main(lambda: read_own_records(path)))
        return [[next(stored) for _ in split.records] for split in experiment.train]
    answers = [
        experiment.evaluator.starting_answers(split, f"{split.name}, training answers") for split in experiment.train
    ]
    everything = [record for records in answers for record in records]
    run_on_main(lambda: write_records(path, everything))
    train, failed = labelled(everything), failures(everything)
    if experiment.spec.is_verifier and not any(map(has_label, everything)):
        print_main(UNCHECKED)
        return answers
    if train or not set(failed) & set(TRANSIENT):
        check_enough_graded(everything, experiment.recipe.run.max_failed_share)
    if not train:
        fix = f"The calls failed: {counted(failed)}." if failed else "Check that the grader suits the accepted answers."
        raise ConfTunerError(f"No training answer could be graded. {fix}")
    accuracy = sum(bool(record["correct"]) for record in train) / len(train)
    print_main(f"{accuracy:.1%} of {len(train)} graded training answers are right.")
    cut = Counter(
        "cut short by max_new_tokens" for r in everything if r["correct"] is None and r.get("hit_token_limit")
    )
    if failed or cut:
        print_main(f"Warning: these are left out of training: {counted(failed + cut)}.")
    for warning in training_warnings(accuracy, len(train), experiment.spec.prompt.from_application):
        print_main(f"Warning: {warning}")
    return answers


def _about(experiment: Experiment, graded: list[Record]) -> str:
    """What the report says first: the model, and the labels that it learned from."""
    name, wrong = Path(experiment.source.model_name_or_path).name, sum(not record["correct"] for record in graded)
    about = f"The model is {name}."
    if graded:
        about += f" There were {len(graded)} labelled replies to learn from, of which {wrong} were wrong."
    elif experiment.spec.is_verifier and (experiment.train or experiment.earlier_replies):
        about += f" {UNCHECKED}"
    if marked := sum(bool(record.get("wrong_spans")) for record in graded):
        about += f" In {marked}, the wrong part was marked."
    tested = (record for split in experiment.evaluation for record in split.records)
    if judges := Counter(record["graded_by"] for record in (*graded, *tested) if record.get("graded_by")):
        about += (
            f" With the test rows, {judges.total()} labels are a model's and not people's: {' and '.join(judges)} gave "
            "them. So the figures show agreement with that judge."
        )
    return about


def _save_results(folder: RunFolder, methods: dict[str, RecordsByMethod], about: str, has_adapter: bool) -> None:
    for name, by_method in methods.items():
        for method, records in by_method.items():
            write_records(folder.records_path(f"{name}/{method}"), ({**r, "scored_by": method} for r in records))
    results = {name: {method: score(rows) for method, rows in by_method.items()} for name, by_method in methods.items()}
    write_json(folder.path / "metrics.json", results)
    write_report(folder.path / "report.html", methods, about=f"{about} {overall_verdict(results)}".strip())
    if has_adapter:
        write_card(folder.path, folder.path, str(folder.final_path))
        folder.reach("trained")
    everything = (record for by_method in methods.values() for records in by_method.values() for record in records)
    if set(failures(everything)) & set(TRANSIENT):
        print_main(
            "Warning: some calls to an endpoint failed, and are left ungraded. The same command tries them again."
        )
    else:
        folder.reach("finished")
