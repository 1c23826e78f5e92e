"""Have the model revise the answers that it is unsure of, and keep the rest."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from conftuner_trl.data.tasks import Task
from conftuner_trl.distributed import print_main, run_on_main
from conftuner_trl.errors import ConfTunerError, check_fraction
from conftuner_trl.experiment.evaluation import graded_answers, with_cue
from conftuner_trl.experiment.experiment import Experiment
from conftuner_trl.experiment.recipe import Recipe
from conftuner_trl.experiment.splits import Split
from conftuner_trl.metrics.formatting import summary_table
from conftuner_trl.metrics.routing import changes, least_confident, replaced
from conftuner_trl.models.local import LocalModel
from conftuner_trl.outputs import set_aside, write_output
from conftuner_trl.prompting.replies import after_thinking, parse_reply
from conftuner_trl.records import Record, shown_question
from conftuner_trl.storage import write_json, write_records

_AGAIN = "You were unsure of that. Think it over, and keep or change your answer. Reply in the same form.\n\n"


def self_correct(recipe: Recipe, threshold: float) -> dict[str, Any]:
    """Revise the answers below `threshold`, and write and return what that changed in each evaluation set."""
    check_fraction("threshold", threshold)
    if recipe.spec(Task()).keeps_replies:
        raise ConfTunerError("This adapter only rates replies, so it has none to revise. Use `cascade`.")
    experiment = Experiment(recipe)
    model, folder, results = experiment.model(recipe.run.adapter), Path(str(recipe.training.output_dir)), {}
    summary = folder / "self_correction.json"
    paths = [folder / f"{split.name}.revised.jsonl" for split in experiment.evaluation]
    run_on_main(lambda: set_aside("self-correct", [summary, *paths], recipe.run.files()))
    for split, path in zip(experiment.evaluation, paths, strict=True):
        first = experiment.evaluator.own_answers(model, split)
        merged = replaced(first, _revised(model, split, first, least_confident(first, None, threshold)), "revised")
        run_on_main(partial(write_output, "self-correct", path, partial(write_records, records=merged)))
        results[split.name] = {"threshold": threshold} | changes(merged, "revised")
    run_on_main(lambda: write_output("self-correct", summary, partial(write_json, value=results)))
    print_main(f"{summary_table(results)}\n\nThe records and self_correction.json are in {folder}.")
    return results


def _revised(model: LocalModel, split: Split, first: list[Record], unsure: list[int]) -> dict[int, Record]:
    asked = []
    for i in unsure:
        record = split.records[i]
        turns = record.get("messages") or [{"role": "user", "content": shown_question(record)}]
        earlier = after_thinking(parse_reply(first[i]["response"] or "").body).strip()
        again = [
            {"role": "assistant", "content": earlier},
            {"role": "user", "content": _AGAIN + shown_question(record)},
        ]
        asked.append(record | {"messages": [*turns, *again]})
    split = replace(split, records=asked)
    revised = with_cue(model, split, graded_answers(model, split, f"{split.name}, revising"), again=model.activated)
    return dict(zip(unsure, revised, strict=True))
