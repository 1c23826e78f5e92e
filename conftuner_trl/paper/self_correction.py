"""Spend more tokens on the answers that the model is unsure of, by a vote or a revision, and keep the rest."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from conftuner_trl.data.tasks import Task
from conftuner_trl.distributed import print_main, run_on_main
from conftuner_trl.errors import ConfTunerError, check_fraction
from conftuner_trl.evaluation.formatting import summary_table
from conftuner_trl.evaluation.scores import auroc_within
from conftuner_trl.models.chat import Sampling
from conftuner_trl.models.local import LocalModel
from conftuner_trl.outputs import set_aside, write_output
from conftuner_trl.paper.config import PaperConfig
from conftuner_trl.paper.routing import changes, least_confident, replaced
from conftuner_trl.paper.voting import THRESHOLD, gather_votes, tally, tokens_in, weight_of
from conftuner_trl.prompting.replies import parse_reply
from conftuner_trl.prompting.thoughts import after_thinking
from conftuner_trl.records import Record, shown_question, updated
from conftuner_trl.run.evaluator import graded_answers, with_cue
from conftuner_trl.run.experiment import Experiment
from conftuner_trl.run.recipe import Recipe
from conftuner_trl.run.split import Split
from conftuner_trl.storage import write_json, write_records

_PAPERS_THRESHOLD = 0.5
_AGAIN = "You were unsure of that. Think it over, and keep or change your answer. Reply in the same form.\n\n"


def self_correct(recipe: Recipe, threshold: float | None) -> dict[str, Any]:
    """Reconsider the answers below `threshold`, and write and return what that changed in each evaluation set."""
    check_fraction("threshold", threshold)
    keys = recipe.paper or PaperConfig()
    if threshold is None:
        threshold = THRESHOLD if keys.self_correction == "vote" else _PAPERS_THRESHOLD
    if recipe.spec(Task()).keeps_replies:
        raise ConfTunerError("This adapter only rates replies, so it has none to revise. Use `cascade`.")
    experiment = Experiment(recipe)
    model, folder, results = experiment.with_adapter(recipe.run.adapter), Path(str(recipe.training.output_dir)), {}
    summary = folder / "self_correction.json"
    paths = [folder / f"{split.name}.revised.jsonl" for split in experiment.eval_sets]
    run_on_main(lambda: set_aside("self-correct", [summary, *paths], recipe.run.files()))
    for split, path in zip(experiment.eval_sets, paths, strict=True):
        first = experiment.evaluator.own_answers(model, split)
        own_answers = partial(experiment.evaluator.own_answers, model)
        if keys.self_correction == "vote":
            replies = gather_votes(first, partial(_sampled, own_answers, split), threshold, keys.max_answers)
            second = {i: _winner(votes) for i, votes in enumerate(replies) if len(votes) > 1}
        else:
            second = _revised(model, split, first, least_confident(first, None, threshold))
            replies = [[reply, second[i]] if i in second else [reply] for i, reply in enumerate(first)]
        merged = replaced(first, second, "revised")
        run_on_main(partial(write_output, "self-correct", path, partial(write_records, records=merged)))
        results[split.name] = {"threshold": threshold} | changes(merged, "revised") | _cost_and_ranking(replies)
    run_on_main(lambda: write_output("self-correct", summary, partial(write_json, value=results)))
    print_main(f"{summary_table(results)}\n\nThe records and self_correction.json are in {folder}.")
    return results


def _sampled(
    own_answers: Callable[[Split, Sampling], list[Record]], split: Split, unsure: list[int], sampling: Sampling
) -> list[Record]:
    return own_answers(replace(split, records=[split.records[i] for i in unsure]), sampling)


def _winner(replies: list[Record]) -> Record:
    kept = ("response", "answer", "confidence", "calibrated", "correct", "mean_logprob")
    votes = [{key: reply.get(key) for key in kept} | {"tokens": tokens_in([reply])} for reply in replies]
    return updated(tally(replies)[0], {"votes": votes})


def _cost_and_ranking(replies: list[list[Record]]) -> dict[str, Any]:
    """The tokens spent, and how well the ratings rank the replies to one question, which is what a vote needs."""
    rated = [
        updated(reply, {"confidence": weight_of(reply), "asked": str(i)})
        for i, own in enumerate(replies)
        for reply in own
    ]
    return {
        "tokens_before": tokens_in([own[0] for own in replies]),
        "tokens_after": tokens_in(rated),
        "auroc_within_question": auroc_within(rated, "asked"),
    }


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
    revised = graded_answers(model, model, split, f"{split.name}, revising")
    revised = with_cue(model, split, revised, again=model.activated)
    return dict(zip(unsure, revised, strict=True))
