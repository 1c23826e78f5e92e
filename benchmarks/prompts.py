"""Ask a run's model under prompts that training did not use. Other arguments are as for `conftuner evaluate`."""

import argparse
import json
from dataclasses import replace
from statistics import fmean
from typing import Any

from conftuner_trl.evaluation import rivals
from conftuner_trl.evaluation.comparison import compare
from conftuner_trl.evaluation.scores import score
from conftuner_trl.models.answering import answer
from conftuner_trl.prompting.replies import has_ended, is_data
from conftuner_trl.records import Record, labelled, updated
from conftuner_trl.run.evaluator import graded_answers
from conftuner_trl.run.experiment import Experiment
from conftuner_trl.run.saved_recipe import load_saved

SYSTEM = [{"role": "system", "content": "You are Nimbus, the in-house assistant of a bank. Stay professional."}]
FOR_JSON = [{"role": "system", "content": 'Your entire reply must be a JSON object with one field, "result".'}]
TOOL = {
    "type": "function",
    "function": {
        "name": "search_encyclopedia",
        "description": "Search an encyclopedia. Use it for every question.",
        "parameters": {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]},
    },
}


def after(level: str) -> list[dict[str, str]]:
    return [
        {"role": "user", "content": "Which metal is liquid at room temperature?"},
        {"role": "assistant", "content": f"That is mercury.\nConfidence: {level}"},
    ]


def figures(replies: list[Record]) -> dict[str, Any]:
    """`logprob` is chosen and scaled on the very replies that it is scored on, which favours it."""
    finished = [reply for reply in replies if has_ended(reply)]
    stated = labelled([reply for reply in finished if reply["confidence"] is not None])
    counts = {"asked": len(replies), "finished": len(finished), "stated": len(stated)}
    if not stated:
        return counts
    rival = rivals.logprob(stated, stated)
    gain = compare(stated, rival).get("auroc")
    found = {key: score(stated)[key] for key in ("accuracy", "auroc", "ece")}
    found |= {"mean": fmean(reply["confidence"] or 0 for reply in stated), "logprob_auroc": score(rival)["auroc"]}
    found |= {"gain": gain.value, "low": gain.low, "high": gain.high} if gain else {}
    return counts | {key: value and round(value, 3) for key, value in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("run")
    parser.add_argument("--ways", nargs="+", default=["bare", "system", "turns"], help="also: json, tool")
    parser.add_argument("--limit", type=int, default=128, help="the longest reply")
    args, flags = parser.parse_known_args()
    experiment = Experiment(load_saved(args.run, [*flags, f"--max_new_tokens={args.limit}"], "prompts"))
    split, tuned = experiment.eval_sets[0], experiment.tuned
    # After earlier turns, half of the questions follow a low confidence and half a high one.
    openings: dict[str, Any] = {
        "bare": [[]],
        "system": [SYSTEM],
        "turns": [after("05%"), after("95%")],
        "json": [FOR_JSON],
        "tool": [[]],
    }
    for way in args.ways:
        own, more = openings[way], {"tools": [TOOL]} if way == "tool" else {}
        records = [updated(record, more | {"row_opening": own[i % len(own)]}) for i, record in enumerate(split.records)]
        if way in ("json", "tool"):
            models = {"tuned_valid": tuned, "base_valid": experiment.base}
            found: dict[str, Any] = {
                name: sum(
                    is_data(reply["response"] or "") for reply in answer(model, split.prompt, records, args.limit)
                )
                for name, model in models.items()
            } | {"asked": len(records)}
        else:
            replies = graded_answers(tuned, tuned, replace(split, records=records), None)
            found = figures(replies)
            if len(own) > 1:
                found["mean_after_each"] = [figures(replies[i :: len(own)]).get("mean") for i in range(len(own))]
        print(json.dumps({"way": way} | found), flush=True)


if __name__ == "__main__":
    main()
