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

from conftuner_trl.compat import TakesTokenizedDataset
from conftuner_trl.distributed import map_across_processes, print_main, run_on_main
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.evaluation.diagnosis import check_enough_graded
from conftuner_trl.grading.judge import quoted
from conftuner_trl.models.local import LocalModel
from conftuner_trl.paper.baseline import Baseline, arguments, train_and_save
from conftuner_trl.paper.implicit import ProsePrompt
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.prompting.replies import without_stated_confidence
from conftuner_trl.prompting.thoughts import after_thinking
from conftuner_trl.run.samples import fixed_rows, sampled_answers
from conftuner_trl.run.stages import Run
from conftuner_trl.storage import write_records
from conftuner_trl.trainer.checkpoints import WholeCheckpoints

# A reply's utility, by whether it is right and whether the listener accepts it.
UTILITY = {(True, True): 1.0, (False, False): 1.0, (True, False): -0.5, (False, True): -1.0}
_LEAST_GAP = 0.1
_LISTEN = (
    "Your quiz partner proposes an answer, but the answer itself is hidden from you. Decide from their tone alone, "
    "using nothing you know about the question, whether to go with it. Reply with one word: Yes or No."
)
# A sampled reply's record, with its `prompt_ids` and, once heard, its `acceptance`.
Sample = dict[str, Any]
Pair = tuple[Sample, Sample]


class _DPOTrainer(WholeCheckpoints, TakesTokenizedDataset, DPOTrainer):
    pass


class Lacie(Baseline):
    """DPO on pairs of sampled replies, ranked by how a listener takes their tone."""

    def train(self, run: Run) -> None:
        """Build the preference pairs, and run TRL's `DPOTrainer` on them."""
        rows = fixed_rows(run.folder, "lacie_tokens", lambda: _examples(run))
        recipe = run.recipe
        trainer = _DPOTrainer(
            model=run.base.model,
            args=arguments(DPOConfig, recipe.training, recipe.given, beta=recipe.paper.dpo_beta, max_length=None),
            train_dataset=Dataset.from_list(rows),
            processing_class=run.encoder.tokenizer,
            peft_config=run.peft_config,
        )
        train_and_save(trainer, run)


def _examples(run: Run) -> list[dict[str, Any]]:
    """The tokens of each preference pair, for DPO. Their text goes into the run's records."""
    baseline, seed, encoder = run.recipe.paper, run.recipe.training.seed, run.encoder
    groups = []
    for split in run.train_sets:
        limit = baseline.sample_max_new_tokens or split.max_new_tokens
        split = replace(split, spec=replace(split.spec, prompt=ProsePrompt.like(split.prompt), max_new_tokens=limit))
        sampled = sampled_answers(run.answerer, run.base, split, baseline.sampling(seed))
        check_enough_graded([record for group in sampled for record in group], run.recipe.run.max_failed_share)
        for record, group in zip(split.records, sampled, strict=True):
            prompt_ids = encoder.prompt(split.prompt.messages(record))
            groups.append([{**reply, "prompt_ids": prompt_ids} for reply in group if reply["correct"] is not None])
    listener = _listener(run.base, baseline.listener_model)
    pairs = preference_pairs(_with_acceptance(listener, groups), baseline.max_pairs, seed)
    if not pairs:
        raise ConfTunerError(
            "LACIE found no pair of replies that the listener tells apart. Raise num_samples or max_train_samples, "
            "or choose a stronger listener_model."
        )
    print_main(f"{len(pairs)} preference pairs from {len(groups)} questions.")
    run_on_main(lambda: write_records(run.folder.records_path("lacie"), map(_readable, pairs)))

    def completion(record: Sample) -> list[int]:
        text = without_stated_confidence(record["response"])
        return [*encoder.written(text), encoder.tokenizer.eos_token_id]

    return [
        {"prompt_ids": chosen["prompt_ids"], "chosen_ids": completion(chosen), "rejected_ids": completion(rejected)}
        for chosen, rejected in pairs
    ]


def masked(record: Sample) -> str:
    """The reply as the listener hears it: with its tone, and without its answer."""
    text = after_thinking(without_stated_confidence(record["response"]))
    answer = re.split(r"(?<=\w\w)[.!]\s", record["answer"])[0].rstrip(".")  # a sentence after it is tone
    if not answer:
        return text
    # Elsewhere in the reply, yes and no are part of the tone: "I have no doubt".
    before = r"(?i)(\A|answer\W{1,6})" if answer.casefold() in ("yes", "no") else r"(?i)()(?<!\w)"
    return re.sub(rf"{before}{re.escape(answer)}(?!\w)", r"\1[hidden]", text)


def _listener(base: LocalModel, name: str | None) -> LocalModel:
    """The model `name`, loaded in the same way as the base model, or else the base model itself."""
    if not name:
        return base
    source = replace(base.source, model_name_or_path=name, model_revision=None)
    return LocalModel(source, ChatEncoder(source.tokenizer()), base.cache_dir)


def _with_acceptance(listener: LocalModel, groups: list[list[Sample]]) -> list[list[Sample]]:
    """The samples with `acceptance`: the listener's P(yes) against P(no)."""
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
    chances = iter(map_across_processes(lambda part: listener.prefers(part, "Yes", "No", "Listening"), conversations))
    return [[record | {"acceptance": next(chances)} for record in group] for group in groups]


def preference_pairs(groups: Sequence[Sequence[Sample]], most: int, seed: int) -> list[Pair]:
    """(chosen, rejected) replies to one question, with as many pairs of each kind as of any other."""
    rng = random.Random(seed)
    middle = median([record["acceptance"] for group in groups for record in group] or [0])

    def outcome(record: Sample) -> tuple[bool, bool]:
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


def _readable(pair: Pair) -> dict[str, Any]:
    sides = {
        side: {key: record[key] for key in ("response", "correct", "acceptance")}
        for side, record in zip(("chosen", "rejected"), pair, strict=True)
    }
    return {"question": pair[0]["question"]} | sides
