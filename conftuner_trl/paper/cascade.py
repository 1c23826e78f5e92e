"""Send the least confident answers to a stronger model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from conftuner_trl.distributed import print_main, run_on_main
from conftuner_trl.errors import ConfTunerError, check_fraction
from conftuner_trl.evaluation.figures import save_png
from conftuner_trl.evaluation.formatting import summary_table
from conftuner_trl.hub.calibration_file import read_calibration
from conftuner_trl.hub.confident_model import ConfidentModel
from conftuner_trl.hub.saved_threshold import COLUMNS
from conftuner_trl.models.answering import answer
from conftuner_trl.models.chat import Writer
from conftuner_trl.outputs import set_aside, write_output
from conftuner_trl.paper.routing import (
    BUDGETS,
    accuracy_curve,
    changes,
    least_confident,
    ranked_by,
    replaced,
)
from conftuner_trl.prompting.replies import parse_reply
from conftuner_trl.records import Record
from conftuner_trl.run.evaluator import graded_answers
from conftuner_trl.run.experiment import Experiment
from conftuner_trl.run.recipe import Recipe
from conftuner_trl.run.split import Split
from conftuner_trl.storage import write_json, write_records


@dataclass(frozen=True)
class Routed:
    """A cascade's answer to one question. `confidence` and `calibrated` are always the small model's.

    If the strong one failed, `failure` says how, and the small one answers.
    """

    answer: str | None
    confidence: float | None
    answered_by: str
    failure: str | None = None
    calibrated: float | None = None


def ask_cascade(
    small: ConfidentModel, strong: Writer, question: str, threshold: float, route_by: str | None = None
) -> Routed:
    """One live question, which goes on to `strong` if `small` is less sure than `threshold`, by `route_by`."""
    check_fraction("threshold", threshold)
    route_by = _routing_score(route_by, is_calibrated=small.rater.calibration is not None)
    first = small.ask(question)
    if first.abstained:  # here `threshold` decides, and not one that is saved with the model
        first = replace(first, answer=parse_reply(first.response, small.prompt.scale).answer)
    kept, score = Routed(first.answer, first.confidence, "small", calibrated=first.calibrated), getattr(first, route_by)
    if score is not None and score >= threshold:
        return kept
    (second,) = answer(strong, small.prompt, [{"question": question.strip()}], small.max_new_tokens)
    if second.get("reply_failure") or not second["answer"]:
        return replace(kept, failure=second.get("reply_failure") or "no_answer")
    return replace(kept, answer=second["answer"], answered_by="strong")


def cascade(
    recipe: Recipe, budget: float | None, threshold: float | None, route_by: str | None = None
) -> dict[str, Any]:
    """Route by `budget` or `threshold`. With neither, the strong model answers everything, to compare the orders."""
    _routing_score(route_by, is_calibrated=read_calibration(str(recipe.run.adapter)) is not None)  # to refuse early
    check_fraction("budget", budget)
    check_fraction("threshold", threshold)
    strong, experiment = recipe.run.open("strong"), Experiment(recipe)
    folder, results = Path(str(recipe.training.output_dir)), {}
    names = [f"{split.name}.{kind}" for split in experiment.eval_sets for kind in ("routed.jsonl", "cascade.png")]
    run_on_main(lambda: set_aside("cascade", [folder / name for name in ("cascade.json", *names)], recipe.run.files()))
    compares = budget is None and threshold is None
    untuned = {
        split.name: experiment.evaluator.untuned(split, experiment.trained_on, ask_p_true=False)
        for split in experiment.eval_sets
        if compares
    }
    experiment.base.unload()
    for split, first in zip(experiment.eval_sets, _first_answers(experiment), strict=True):
        # Asked on another scale than its own, a calibrated adapter gives no `calibrated`.
        column = _routing_score(route_by, is_calibrated=any(record.get("calibrated") is not None for record in first))
        scores: Any = [record.get(column) for record in first]
        unsure = least_confident(ranked_by(first, scores), budget, threshold)
        handed = replace(split, records=[split.records[i] for i in unsure])
        second = graded_answers(strong, experiment.base, handed, f"{split.name}, strong model")
        merged = replaced(first, dict(zip(unsure, second, strict=True)), "routed")
        _write(folder / f"{split.name}.routed.jsonl", partial(write_records, records=merged))
        results[split.name] = changes(merged, "routed")
        print_main(summary_table({split.name: results[split.name]}))
        if compares:
            curves = _compare(split, first, second, untuned[split.name], folder)
            results[split.name] = results[split.name] | {"budgets": BUDGETS, "accuracy": curves}
    _write(folder / "cascade.json", partial(write_json, value=results))
    print_main(f"\nThe records and cascade.json are in {folder}.")
    return results


def _routing_score(route_by: str | None, is_calibrated: bool) -> str:
    """The rating to route by: `confidence`, as in the paper, or by default `calibrated` if the adapter has it."""
    if route_by not in (None, *COLUMNS):
        raise ConfTunerError(f"route_by is `confidence` or `calibrated`, and not {route_by!r}.")
    if route_by == "calibrated" and not is_calibrated:
        raise ConfTunerError(
            "This adapter gives no `calibrated` here. Ask it on its own scale, or add one with `conftuner calibrate`."
        )
    return route_by or ("calibrated" if is_calibrated else "confidence")


def _write(path: Path, write: Callable[[Path], None]) -> None:
    run_on_main(lambda: write_output("cascade", path, write))


def _first_answers(experiment: Experiment) -> list[list[Record]]:
    model = experiment.with_adapter(experiment.recipe.run.adapter)
    answers = [experiment.evaluator.own_answers(model, split) for split in experiment.eval_sets]
    model.unload()
    return answers


def _compare(
    split: Split, first: list[Record], second: list[Record], untuned: dict[str, list[Record]], folder: Path
) -> dict[str, Any]:
    orders = {"tuned": first} | {name: untuned[name] for name in ("base", "logprob") if name in untuned}
    if any(estimates := [record.get("calibrated") for record in first]):
        orders["calibrated"] = ranked_by(first, estimates)
    orders["random"] = [record | {"confidence": 0} for record in first]
    curves = {name: accuracy_curve(records, second) for name, records in orders.items()}
    _write(folder / f"{split.name}.cascade.png", partial(save_cascade, budgets=BUDGETS, curves=curves))
    rows = {
        name: {f"{b:.0%}": value for b, value in zip(BUDGETS, curve, strict=True)} for name, curve in curves.items()
    }
    print_main(f"\nAccuracy by the share sent on, also drawn in {split.name}.cascade.png:\n{summary_table(rows)}")
    return curves


def save_cascade(path: Path, budgets: Sequence[float], curves: dict[str, Any]) -> None:
    """Write each order's accuracy against the share of questions sent on, as a PNG."""
    figure = Figure(figsize=(4.8, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot(budgets, np.array(curve, dtype=float), ":" if name == "random" else "o-", markersize=3, label=name)
    axes.set(xlabel="Cost: share of questions sent to the strong model", ylabel="Accuracy")
    axes.legend(title="Routed by", frameon=False, fontsize=8)
    save_png(figure, path)
