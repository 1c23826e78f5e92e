"""Send the least confident answers to a stronger model."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from .ask import ConfidentModel
from .distributed import on_main, say
from .errors import check_fraction
from .evaluation import graded_answers, own_answers, untuned_methods
from .generation import ChatModel
from .generation.answering import answer
from .metrics import summary_table
from .plan import Assignment, Plan, make_plan
from .recipe import Recipe
from .records import Record, write_json, write_records
from .report.figures import save_cascade
from .routing import BUDGETS, accuracy_curve, changes, least_confident, replaced


@dataclass(frozen=True)
class Routed:
    """`confidence` is the small model's. If the strong one failed, `failure` says how, and the small one answers."""

    answer: str | None
    confidence: float | None
    answered_by: str
    failure: str | None = None


def ask_cascade(small: ConfidentModel, strong: ChatModel, question: str, threshold: float) -> Routed:
    """One live question, which goes on to `strong` if `small` is less sure than `threshold`."""
    check_fraction("threshold", threshold)
    first = small.ask(question)
    if first.confidence is not None and first.confidence >= threshold:
        return Routed(first.answer, first.confidence, "small")
    (second,) = answer(strong, small.prompt, [{"question": question.strip()}], small.max_new_tokens)
    if second.get("reply_failure") or not second["answer"]:
        return Routed(first.answer, first.confidence, "small", second.get("reply_failure") or "no_answer")
    return Routed(second["answer"], first.confidence, "strong")


def cascade(recipe: Recipe, budget: float | None, threshold: float | None) -> dict[str, Any]:
    """Route by `budget` or `threshold`. With neither, the strong model answers everything, to compare the orders."""
    check_fraction("budget", budget)
    check_fraction("threshold", threshold)
    recipe.run.p_true = False
    strong, plan = recipe.run.open("strong"), make_plan(recipe)
    folder, results = Path(str(recipe.training.output_dir)), {}
    compares = budget is None and threshold is None
    untuned = {work.name: untuned_methods(plan, work, plan.trained_on) for work in plan.evaluation if compares}
    plan.base.unload()
    for work, first in zip(plan.evaluation, _first_answers(plan), strict=True):
        unsure = least_confident(first, budget, threshold)
        handed = replace(work, records=[work.records[i] for i in unsure])
        second = graded_answers(strong, handed, f"{work.name}, strong model")
        merged = replaced(first, dict(zip(unsure, second, strict=True)), "routed")
        on_main(partial(write_records, folder / f"{work.name}.routed.jsonl", merged))
        results[work.name] = changes(merged, "routed")
        say(summary_table({work.name: results[work.name]}))
        if compares:
            curves = _compare(work, first, second, untuned[work.name], folder)
            results[work.name] = results[work.name] | {"budgets": BUDGETS, "accuracy": curves}
    on_main(lambda: write_json(folder / "cascade.json", results))
    say(f"\nThe records and cascade.json are in {folder}.")
    return results


def _first_answers(plan: Plan) -> list[list[Record]]:
    model = plan.model(plan.recipe.run.adapter)
    answers = [own_answers(plan, model, work) for work in plan.evaluation]
    model.unload()
    return answers


def _compare(
    work: Assignment, first: list[Record], second: list[Record], untuned: dict[str, list[Record]], folder: Path
) -> dict[str, Any]:
    orders = {"tuned": first} | {name: untuned[name] for name in ("base", "logprob") if name in untuned}
    orders["random"] = [record | {"confidence": 0} for record in first]
    curves = {name: accuracy_curve(records, second) for name, records in orders.items()}
    on_main(lambda: save_cascade(folder / f"{work.name}.cascade.png", BUDGETS, curves))
    rows = {
        name: {f"{b:.0%}": value for b, value in zip(BUDGETS, curve, strict=True)} for name, curve in curves.items()
    }
    say(f"\nAccuracy by the share sent on, also drawn in {work.name}.cascade.png:\n{summary_table(rows)}")
    return curves
