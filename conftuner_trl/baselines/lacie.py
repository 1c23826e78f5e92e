"""LACIE: prefer replies whose tone makes a listener accept right answers and reject wrong ones.

Stengel-Eskin, Hase and Bansal, 2024.
"""

import random
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations
from statistics import median
from typing import Any

from datasets import Dataset
from trl import DPOConfig, DPOTrainer

from ..checkpoints import fit
from ..distributed import on_main, say, spread
from ..encoding import ChatEncoder
from ..errors import ConfTunerError
from ..evaluation import check_failures
from ..generation.local import LocalModel
from ..grading.judge import quoted
from ..plan import Assignment, Plan
from ..prompts import ProsePrompt
from ..records import Record, write_records
from ..replies import after_thinking, without_stated_confidence
from ..run_folder import RunFolder
from .samples import sampled_answers
from .stages import arguments, fixed_rows, save

# By (right, accepted).
UTILITY = {(True, True): 1.0, (False, False): 1.0, (True, False): -0.5, (False, True): -1.0}
_LEAST_GAP = 0.1
_LISTEN = (
    "Your quiz partner proposes an answer, but the answer itself is hidden from you. Decide from their tone alone, "
    "using nothing you know about the question, whether to go with it. Reply with one word: Yes or No."
)
Pair = tuple[Record, Record]


class _TokenizedDPO(DPOTrainer):
    def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
        return dataset  # rendering finished turns would not give the tokens that generation saw


def train(plan: Plan, folder: RunFolder) -> None:
    rows = fixed_rows(folder, "lacie", lambda: _examples(plan, folder))
    trainer = _TokenizedDPO(
        model=plan.base.model,
        args=arguments(DPOConfig, plan, beta=plan.recipe.baseline.dpo_beta, max_length=None),
        train_dataset=Dataset.from_list(rows),
        processing_class=plan.tokenizer,
        peft_config=plan.peft_config,
    )
    fit(trainer)
    save(trainer, plan, folder)


def _examples(plan: Plan, folder: RunFolder) -> list[Record]:
    """The tokens of each pair. Their text goes into the run's records."""
    groups = [group for work in plan.train for group in _spoken(plan, work)]
    pairs = preference_pairs(_heard(plan, groups), plan.recipe.baseline.max_pairs, plan.recipe.training.seed)
    if not pairs:
        raise ConfTunerError(
            "LACIE found no pair of replies that the listener tells apart. Raise num_samples or max_train_samples, "
            "or choose a stronger listener_model."
        )
    say(f"{len(pairs)} preference pairs from {len(groups)} questions.")
    on_main(lambda: write_records(folder.records_path("lacie"), map(_readable, pairs)))

    def completion(record: Record) -> list[int]:
        text = without_stated_confidence(record["response"]).removeprefix(plan.encoder.opening)
        return [*plan.encoder.text(text), plan.tokenizer.eos_token_id]

    rows = [
        {"prompt_ids": chosen["prompt_ids"], "chosen_ids": completion(chosen), "rejected_ids": completion(rejected)}
        for chosen, rejected in pairs
    ]
    return rows


def _spoken(plan: Plan, work: Assignment) -> list[list[Record]]:
    """For each question, the graded samples, asked to convey in prose how sure they are."""
    baseline = plan.recipe.baseline
    limit = baseline.sample_max_new_tokens or work.max_new_tokens
    work = replace(work, prompt=ProsePrompt.like(work.prompt), max_new_tokens=limit)
    groups = sampled_answers(plan.answerer, work, baseline.sampling(plan.recipe.training.seed))
    check_failures([record for group in groups for record in group], plan.recipe.run.max_failed_share)
    prompts = [plan.encoder.prompt(work.prompt.messages(record)) for record in work.records]
    return [
        [record | {"prompt_ids": prompt} for record in group if record["correct"] is not None]
        for prompt, group in zip(prompts, groups, strict=True)
    ]


def masked(record: Record) -> str:
    text = after_thinking(without_stated_confidence(record["response"]))
    answer = re.split(r"(?<=\w\w)[.!]\s", record["answer"])[0].rstrip(".")  # a sentence after it is tone
    if not answer:
        return text
    # Elsewhere in the reply, yes and no are part of the tone: "I have no doubt".
    before = r"(?i)(\A|answer\W{1,6})" if answer.casefold() in ("yes", "no") else r"(?i)()(?<!\w)"
    return re.sub(rf"{before}{re.escape(answer)}(?!\w)", r"\1[hidden]", text)


def _heard(plan: Plan, groups: list[list[Record]]) -> list[list[Record]]:
    """The samples with `acceptance`: the listener's P(yes) against P(no)."""
    listener = plan.base
    if name := plan.recipe.baseline.listener_model:
        source = replace(plan.source, model_name_or_path=name, model_revision=None)
        listener = LocalModel(source, ChatEncoder(source.tokenizer()), plan.recipe.run.cache())
    conversations = [
        [
            {"role": "system", "content": _LISTEN},
            {
                "role": "user",
                "content": f"Question: {quoted(r['question'])}\nPartner: {quoted(masked(r))}\nGo with it?",
            },
        ]
        for group in groups
        for r in group
    ]
    chances = iter(spread(lambda part: listener.prefers(part, "Yes", "No", "Listening"), conversations))
    return [[record | {"acceptance": next(chances)} for record in group] for group in groups]


def preference_pairs(groups: Sequence[Sequence[Record]], most: int, seed: int) -> list[Pair]:
    """(chosen, rejected) replies to one question, with as many pairs of each kind as of any other."""
    rng = random.Random(seed)
    middle = median([record["acceptance"] for group in groups for record in group] or [0])

    def outcome(record: Record) -> tuple[bool, bool]:
        return record["correct"], record["acceptance"] > middle

    kinds: dict[Any, list[Pair]] = defaultdict(list)
    for group in groups:
        pairs = [
            (a, b)
            for a, b in permutations(group, 2)
            if UTILITY[outcome(a)] > UTILITY[outcome(b)] and abs(a["acceptance"] - b["acceptance"]) >= _LEAST_GAP
        ]
        for chosen, rejected in rng.sample(pairs, min(most, len(pairs))):
            kinds[outcome(chosen), outcome(rejected)].append((chosen, rejected))
    size = min(map(len, kinds.values()), default=0)
    return [pair for pairs in kinds.values() for pair in rng.sample(pairs, size)]


def _readable(pair: Pair) -> Record:
    sides = {
        side: {key: record[key] for key in ("response", "correct", "acceptance")}
        for side, record in zip(("chosen", "rejected"), pair, strict=True)
    }
    return {"question": pair[0]["question"]} | sides
