"""Have the model revise the answers that it is unsure of, and keep the rest."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from .distributed import on_main, say
from .errors import ConfTunerError, check_fraction
from .evaluation import graded_answers, own_answers, with_cue
from .generation.local import LocalModel
from .metrics import summary_table
from .plan import Assignment, make_plan
from .recipe import Recipe
from .records import Record, write_json, write_records
from .replies import after_thinking, parse_reply
from .routing import changes, least_confident, replaced

_AGAIN = "You were unsure of that. Think it over, and keep or change your answer. Reply in the same form.\n\n"


def self_correct(recipe: Recipe, threshold: float) -> dict[str, Any]:
    check_fraction("threshold", threshold)
    if recipe.run.black_box:
        raise ConfTunerError("A black_box adapter only rates replies, so it has none to revise. Use `cascade`.")
    plan = make_plan(recipe)
    model, folder, results = plan.model(recipe.run.adapter), Path(str(recipe.training.output_dir)), {}
    for work in plan.evaluation:
        first = own_answers(plan, model, work)
        merged = replaced(first, _revised(model, work, first, least_confident(first, None, threshold)), "revised")
        on_main(partial(write_records, folder / f"{work.name}.revised.jsonl", merged))
        results[work.name] = {"threshold": threshold} | changes(merged, "revised")
    on_main(lambda: write_json(folder / "self_correction.json", results))
    say(f"{summary_table(results)}\n\nThe records and self_correction.json are in {folder}.")
    return results


def _revised(model: LocalModel, work: Assignment, first: list[Record], unsure: list[int]) -> dict[int, Record]:
    asked = []
    for i in unsure:
        record = work.records[i]
        turns = record.get("messages") or [{"role": "user", "content": record["question"]}]
        earlier = after_thinking(parse_reply(first[i]["response"] or "").body).strip()
        again = [{"role": "assistant", "content": earlier}, {"role": "user", "content": _AGAIN + record["question"]}]
        asked.append(record | {"messages": [*turns, *again]})
    work = replace(work, records=asked)
    revised = with_cue(model, work, graded_answers(model, work, f"{work.name}, revising"), again=model.from_cue)
    return dict(zip(unsure, revised, strict=True))
