"""Compare a model's replies before and after tuning, on conversations to preserve that it was not trained on."""

from dataclasses import replace
from typing import Any

from conftuner_trl.distributed import map_across_processes
from conftuner_trl.models.answering import add_logprobs, answer
from conftuner_trl.models.local import LocalModel
from conftuner_trl.records import Record, has_reply
from conftuner_trl.run.experiment import Experiment
from conftuner_trl.run.split import Split

# Only so many tokens of each reply are compared.
_MOST_TOKENS = 128


def replies_to_preserved(experiment: Experiment, model: LocalModel, when: str) -> list[Split]:
    """Each held-out set, with the model's replies as its records."""

    def replied(split: Split) -> list[Record]:
        limit, desc = min(_MOST_TOKENS, split.max_new_tokens), f"{split.name}, held out, {when}"
        return map_across_processes(lambda part: answer(model, split.prompt, part, limit, desc), split.records)

    return [replace(split, records=replied(split)) for split in experiment.held_out_sets]


def preserved_pairs(experiment: Experiment, starting: list[Split]) -> list[dict[str, Any]]:
    """Each question with its `starting` reply, the tuned model's, and the change in the former's log-probability."""

    def pairs(before: Split, after: Split) -> list[dict[str, Any]]:
        read = map_across_processes(lambda part: add_logprobs(experiment.tuned, before.prompt, part), before.records)
        return [
            {
                "question": old["question"],
                "before": before.prompt.read(old["response"] or "").body,
                "after": before.prompt.read(new["response"] or "").body,
                "logprob_shift": round((again["mean_logprob"] or 0) - (old["mean_logprob"] or 0), 5),
            }
            for old, new, again in zip(before.records, after.records, read, strict=True)
            if has_reply(old)
        ]

    tuned = replies_to_preserved(experiment, experiment.tuned, "tuned model") if starting else []
    return [pair for sets in zip(starting, tuned, strict=True) for pair in pairs(*sets)]
