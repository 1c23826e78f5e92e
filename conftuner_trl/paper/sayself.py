"""SaySelf: learn a reflection and a confidence from how far sampled chains agree, then refine the confidence by RL.

Xu and others, 2024.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from datasets import Dataset
from peft import PeftModel
from trl import RLOOConfig, RLOOTrainer, SFTConfig, SFTTrainer

from conftuner_trl.compat import TakesTokenizedPrompts
from conftuner_trl.data.splits import sample
from conftuner_trl.distributed import map_across_processes, print_main, run_on_main
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.evaluation.diagnosis import check_enough_graded
from conftuner_trl.models.answering import reply_tokens
from conftuner_trl.paper.baseline import Baseline, arguments, train_and_save
from conftuner_trl.paper.sayself_targets import load_embedder, reflect, sampled_targets
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.prompting.replies import parse_reply
from conftuner_trl.prompting.scales import CUE, get_scale
from conftuner_trl.records import has_reply, labelled
from conftuner_trl.run.evaluator import graded_answers
from conftuner_trl.run.samples import fixed_rows
from conftuner_trl.run.stages import Run
from conftuner_trl.storage import saving, write_records, write_text
from conftuner_trl.trainer.checkpoints import WholeCheckpoints, last_checkpoint

_NOT_TRAINED = -100  # the label that transformers' loss skips


class _SFTTrainer(WholeCheckpoints, SFTTrainer):
    pass


class _RLOOTrainer(WholeCheckpoints, TakesTokenizedPrompts, RLOOTrainer):
    pass


def reward(completion: str, correct: bool, scale: str) -> float:
    """`1 - 2 * (correct - confidence)^2` for the text after the cue, or -1 if that states no confidence."""
    confidence = parse_reply(CUE + completion, scale).confidence
    return -1.0 if confidence is None else 1 - 2 * (correct - confidence) ** 2


def reward_function(scale: str) -> Callable[..., list[float]]:
    """`reward` for a batch, as TRL calls it."""

    def calibration(completions: list[str], correct: list[bool], **_: Any) -> list[float]:
        return [reward(text, right, scale) for text, right in zip(completions, correct, strict=True)]

    return calibration


class SaySelf(Baseline):
    """Supervised fine-tuning on reflections, then RL on the confidence alone."""

    def prepare(self, run: Run) -> None:
        """Open the model that writes the reflections, and the one that embeds the chains."""
        self.strong = run.recipe.run.open("strong")
        self.embedder = load_embedder(run.recipe.paper.embedding_model)

    def train(self, run: Run) -> None:
        """Run supervised fine-tuning, unless it has finished before, and then RL."""
        supervised = run.folder.path / "_sft"
        if not run_on_main((supervised / "_complete").exists):
            rows = fixed_rows(run.folder, "sayself_tokens", lambda: self._examples(run))
            _supervise(run, rows, str(supervised))
            run_on_main(lambda: write_text(supervised / "_complete", ""))
        run.base.unload()
        _reinforce(run, str(supervised))

    def _examples(self, run: Run) -> list[dict[str, Any]]:
        """The tokens and labels to imitate. Their text goes into the run's records."""
        recipe, encoder = run.recipe, run.encoder
        sampling, max_failed_share = recipe.paper.sampling(recipe.training.seed), recipe.run.max_failed_share
        rows, readable = [], []
        for split in run.train_sets:
            split = replace(
                split,
                spec=replace(split.spec, max_new_tokens=recipe.paper.sample_max_new_tokens or split.max_new_tokens),
            )
            targets = sampled_targets(
                run.answerer,
                run.base,
                split,
                sampling,
                self.embedder,
                recipe.paper.cluster_threshold,
                max_failed_share,
            )
            reflected = map_across_processes(lambda part: reflect(self.strong, part), targets)
            check_enough_graded(reflected, max_failed_share)
            for target in filter(has_reply, reflected):
                line = get_scale(split.prompt.scale).write(target["confidence"])
                text = f"{target['chain']}\nReflection: {target['reflection']}\n{line}"
                asked = encoder.prompt(split.prompt.messages(target))
                reply = [*encoder.written(text), encoder.tokenizer.eos_token_id]
                rows.append({"input_ids": asked + reply, "labels": [_NOT_TRAINED] * len(asked) + reply})
                readable.append({"question": target["question"], "response": text})
        if not rows:
            raise ConfTunerError(
                "SaySelf has nothing to learn from: no question has both a cluster that is right and a reflection. "
                "Raise num_samples or max_train_samples, and check the strong model."
            )
        print_main(f"{len(rows)} questions have a cluster that is right.")
        run_on_main(lambda: write_records(run.folder.records_path("sayself"), readable))
        return rows


def _supervise(run: Run, rows: list[dict[str, Any]], output_dir: str) -> None:
    recipe = run.recipe
    trainer = _SFTTrainer(
        model=run.base.model,
        args=arguments(SFTConfig, recipe.training, recipe.given, output_dir=output_dir, max_length=None),
        train_dataset=Dataset.from_list(rows),
        processing_class=run.encoder.tokenizer,
        peft_config=run.peft_config,
    )
    trainer.train(resume_from_checkpoint=last_checkpoint(trainer.args))
    with saving(output_dir):
        trainer.save_model()
    trainer.accelerator.free_memory()


def _cued_replies(run: Run, supervised: str, cue: list[int]) -> list[dict[str, Any]]:
    """The supervised model's graded replies up to the cue. With these as prompts, only the confidence is trained."""
    recipe, model, rows = run.recipe, run.with_adapter(supervised), []
    for split in run.train_sets:
        count = math.ceil(recipe.paper.rl_questions / len(run.train_sets))
        split = replace(split, records=sample(split.records, count, recipe.training.seed))
        records = graded_answers(model, model, split, f"{split.name}, answers for RL")
        check_enough_graded(records, recipe.run.max_failed_share)
        for record in labelled(records):
            asked, body = reply_tokens(model, split.prompt, record)
            rows.append({"prompt": " ".join(map(str, asked + body + cue)), "correct": record["correct"]})
    model.unload()
    return rows


def _reinforce(run: Run, supervised: str) -> None:
    recipe, baseline, prompt = run.recipe, run.recipe.paper, run.train_sets[0].prompt
    levels = LevelTree(run.encoder, get_scale(prompt.scale))
    rows = fixed_rows(run.folder, "sayself_rl_tokens", lambda: _cued_replies(run, supervised, levels.cue))
    settings = {
        "learning_rate": baseline.rl_learning_rate,
        "num_generations": baseline.rl_generations,
        "per_device_train_batch_size": baseline.rl_generations * baseline.rl_batch_questions,
        "gradient_accumulation_steps": 1,
        "num_train_epochs": 1,
        "max_completion_length": max(map(len, levels.paths)),
    }
    trainer = _RLOOTrainer(
        model=PeftModel.from_pretrained(run.source.load(), supervised, is_trainable=True),
        reward_funcs=reward_function(prompt.scale),
        args=arguments(RLOOConfig, recipe.training, recipe.given, **settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=run.encoder.tokenizer,
    )
    train_and_save(trainer, run)
