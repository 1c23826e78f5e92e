"""A whole run: answer, grade, train, evaluate, upload."""

import time
from typing import Any

from accelerate import PartialState

from . import hub
from .diagnosis import limit_warnings, result_warnings, training_warnings
from .distributed import on_main, say
from .errors import ConfTunerError
from .evaluation import Methods, check_failures, starting_answers, tuned_methods, untuned_methods
from .generation import TRANSIENT
from .metrics import Metrics, metrics_table, score
from .plan import Plan, make_plan
from .recipe import Recipe
from .records import Record, counted, failures, labelled, read_json, read_own_records, write_json, write_records
from .report import write_report
from .run_folder import RunFolder
from .training import train_conftuner

Results = dict[str, dict[str, Metrics]]


def run(recipe: Recipe) -> Results:
    """Run a recipe, or what is left of it. Returns the metrics by evaluation set and method."""
    plan = make_plan(recipe)
    folder = RunFolder(str(recipe.training.output_dir))
    destination = (
        hub.Destination.of(recipe.training, recipe.run.hub_base_model) if recipe.training.push_to_hub else None
    )
    if destination:
        on_main(destination.check)
    if recipe.run.method == "sayself" and not recipe.run.adapter:
        from .baselines.sayself_targets import load_embedder

        recipe.run.open("strong")  # these fail before the sampling, not after it
        load_embedder(plan)
    stage = on_main(lambda: folder.open(_manifest(plan), recipe.run.overwrite_output_dir))
    if stage == "finished":
        say(f"{folder.path} already holds this run, finished. To run it again, add --overwrite_output_dir.")
    else:
        if stage != "new":
            say(f"Resuming the run in {folder.path}.")
        _work(plan, folder, trained=stage == "trained")

    results: Results = on_main(lambda: read_json(folder.path / "metrics.json"))
    for name, methods in results.items():
        say(f"\n{name}\n{metrics_table(methods)}")
        for warning in result_warnings(methods):
            say(f"Warning: {warning}")
    say(f"\n{'The adapter, ' if recipe.trains else ''}metrics.json and report.html are in {folder.path}.")
    if destination:
        say(f"Uploaded to {on_main(lambda: hub.push(folder.path, destination))}.")
    return results


def _manifest(plan: Plan) -> dict[str, Any]:
    recipe, state = plan.recipe, PartialState()
    return {
        "recipe": recipe.given,
        "fingerprints": plan.fingerprints(),
        "seed": recipe.training.seed,
        "launch": {"type": state.distributed_type.value, "processes": state.num_processes, "device": state.device.type},
        "tasks": {work.name: work.task_name for work in plan.evaluation},
        "resolved_recipe": recipe.resolved(),
    }


def _work(plan: Plan, folder: RunFolder, trained: bool) -> None:
    recipe = plan.recipe
    answers = _training_answers(plan, folder)
    train = labelled([record for records in answers for record in records]) or plan.trained_on
    methods = {work.name: untuned_methods(plan, work, train) for work in plan.evaluation}
    if recipe.trains and not trained:
        started = time.monotonic()
        _train(plan, folder, answers, methods)
        questions = sum(len(work.records) for work in plan.train)
        cost = {"seconds": round(time.monotonic() - started, 1), "questions": questions}
        on_main(lambda: folder.record(stage="trained", training=cost))

    if recipe.run.method == "ensemble":
        from .baselines.ensemble import rate

        methods = {work.name: {"ensemble": rate(plan, work)} | methods[work.name] for work in plan.evaluation}
    else:
        # The tuned model is loaded from what was saved, so that the figures are those of the adapter that users get.
        plan.base.unload()
        tuned = plan.model(recipe.run.adapter or str(folder.path))
        for work in plan.evaluation:
            untuned = methods[work.name]
            methods[work.name] = {"base": untuned["base"]} | tuned_methods(plan, tuned, work, untuned["base"]) | untuned
    on_main(lambda: _save_results(folder, methods))


def _training_answers(plan: Plan, folder: RunFolder) -> list[list[Record]]:
    """For each training set. Once training has begun they stay as they were, even if a failed call would now work."""
    path = folder.records_path("train")
    if not plan.train:
        return []
    if on_main(lambda: path.exists() and folder.has_training()):
        stored = iter(on_main(lambda: read_own_records(path)))
        return [[next(stored) for _ in work.records] for work in plan.train]
    answers = [starting_answers(plan, work, f"{work.name}, training answers") for work in plan.train]
    everything = [record for records in answers for record in records]
    on_main(lambda: write_records(path, everything))
    train, failed = labelled(everything), failures(everything)
    if not train:
        fix = f"The calls failed: {counted(failed)}." if failed else "Check that the grader suits the accepted answers."
        raise ConfTunerError(f"No training answer could be graded. {fix}")
    check_failures(everything, plan.recipe.run.max_failed_share)
    accuracy = sum(record["correct"] for record in train) / len(train)
    say(f"{accuracy:.1%} of {len(train)} graded training answers are right.")
    if failed:
        say(f"Warning: these are left out of training: {counted(failed)}.")
    for warning in limit_warnings(score(everything), "the training") + training_warnings(accuracy, len(train)):
        say(f"Warning: {warning}")
    return answers


def _train(plan: Plan, folder: RunFolder, answers: list[list[Record]], methods: dict[str, Methods]) -> None:
    if plan.recipe.run.method == "conftuner":
        train_conftuner(plan, answers, methods)
    else:
        from .baselines import lacie, sayself

        (lacie if plan.recipe.run.method == "lacie" else sayself).train(plan, folder)


def _save_results(folder: RunFolder, methods: dict[str, Methods]) -> None:
    for name, by_method in methods.items():
        for method, records in by_method.items():
            write_records(folder.records_path(f"{name}/{method}"), records)
    results = {name: {method: score(rows) for method, rows in by_method.items()} for name, by_method in methods.items()}
    write_json(folder.path / "metrics.json", results)
    write_report(folder.path / "report.html", methods)
    everything = (record for by_method in methods.values() for records in by_method.values() for record in records)
    if set(failures(everything)) & set(TRANSIENT):
        say("Warning: some calls to an endpoint failed, and are left ungraded. The same command tries them again.")
    else:
        folder.record(stage="finished")
