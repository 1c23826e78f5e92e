"""SaySelf: learn a reflection and a confidence from how far sampled chains agree, then refine the confidence by RL.

Xu and others, 2024.
"""

import math
from dataclasses import replace
from typing import Any

from datasets import Dataset
from peft import PeftModel
from trl import RLOOConfig, RLOOTrainer, SFTConfig, SFTTrainer

from ..checkpoints import fit, saving
from ..distributed import on_main, say, spread
from ..errors import ConfTunerError
from ..evaluation import check_failures, graded_answers
from ..generation.answering import reply_tokens
from ..levels import LevelTree
from ..plan import Plan
from ..records import Record, has_reply, labelled, write_records, write_text
from ..replies import parse_reply
from ..run_folder import RunFolder
from ..scale import CUE, get_scale
from ..tasks.splits import sample
from .sayself_targets import load_embedder, reflect, sampled_targets
from .stages import arguments, fixed_rows, save


class _TokenizedRLOO(RLOOTrainer):
    def _tokenize_prompts(self, prompts: list[str]) -> tuple[list[list[int]], None, dict[str, Any]]:
        """A prompt here ends inside the reply, which no chat template renders, so it is given as token ids."""
        return [list(map(int, prompt.split())) for prompt in prompts], None, {}


def train(plan: Plan, folder: RunFolder) -> None:
    supervised = folder.path / "_sft"
    if not on_main((supervised / "_complete").exists):
        _supervise(plan, fixed_rows(folder, "sayself", lambda: _examples(plan, folder)), str(supervised))
        on_main(lambda: write_text(supervised / "_complete", ""))
    plan.base.unload()
    _reinforce(plan, folder, str(supervised))


def _examples(plan: Plan, folder: RunFolder) -> list[Record]:
    """The tokens and labels to imitate. Their text goes into the run's records."""
    embedder, strong = load_embedder(plan), plan.recipe.run.open("strong")
    rows, readable = [], []
    for work in plan.train:
        reflected = spread(lambda part: reflect(strong, part), sampled_targets(plan, work, embedder))
        check_failures(reflected, plan.recipe.run.max_failed_share)
        for record in reflected:
            if has_reply(record):
                line = get_scale(work.prompt.scale).write(record["confidence"])
                text = f"{record['chain']}\nReflection: {record['reflection']}\n{line}"
                asked = plan.encoder.prompt(work.prompt.messages(record))
                reply = [*plan.encoder.text(text.removeprefix(plan.encoder.opening)), plan.tokenizer.eos_token_id]
                rows.append({"input_ids": asked + reply, "labels": [-100] * len(asked) + reply})
                readable.append({"question": record["question"], "response": text})
    if not rows:
        raise ConfTunerError(
            "SaySelf has nothing to learn from: no question has both a cluster that is right and a reflection. "
            "Raise num_samples or max_train_samples, and check the strong model."
        )
    say(f"{len(rows)} questions have a cluster that is right.")
    on_main(lambda: write_records(folder.records_path("sayself"), readable))
    return rows


def _supervise(plan: Plan, rows: list[Record], output_dir: str) -> None:
    trainer = SFTTrainer(
        model=plan.base.model,
        args=arguments(SFTConfig, plan, output_dir=output_dir, max_length=None),
        train_dataset=Dataset.from_list(rows),
        processing_class=plan.tokenizer,
        peft_config=plan.peft_config,
    )
    fit(trainer)
    with saving(output_dir):
        trainer.save_model()
    trainer.accelerator.free_memory()


def reward(completion: str, correct: bool, scale: str) -> float:
    confidence = parse_reply(CUE + completion, scale).confidence
    return -1.0 if confidence is None else 1 - 2 * (correct - confidence) ** 2


def _cued_replies(plan: Plan, supervised: str, cue: list[int]) -> list[Record]:
    """The supervised model's graded replies up to the cue. With these as prompts, only the confidence is trained."""
    speaker, rows = plan.model(supervised), []
    for work in plan.train:
        count = math.ceil(plan.recipe.baseline.rl_questions / len(plan.train))
        work = replace(work, records=sample(work.records, count, plan.recipe.training.seed))
        records = graded_answers(speaker, work, f"{work.name}, answers for RL")
        check_failures(records, plan.recipe.run.max_failed_share)
        for record in labelled(records):
            asked, body = reply_tokens(speaker, work.prompt, record)
            rows.append({"prompt": " ".join(map(str, asked + body + cue)), "correct": record["correct"]})
    speaker.unload()
    return rows


def _reinforce(plan: Plan, folder: RunFolder, supervised: str) -> None:
    baseline, scale = plan.recipe.baseline, plan.train[0].prompt.scale
    levels = LevelTree(plan.encoder, get_scale(scale))
    rows = fixed_rows(folder, "sayself_rl", lambda: _cued_replies(plan, supervised, levels.cue))

    def calibration(completions: list[str], correct: list[bool], **_: Any) -> list[float]:
        return [reward(text, right, scale) for text, right in zip(completions, correct, strict=True)]

    settings = {
        "learning_rate": baseline.rl_learning_rate,
        "num_generations": baseline.rl_generations,
        "per_device_train_batch_size": baseline.rl_generations * baseline.rl_batch_questions,
        "gradient_accumulation_steps": 1,
        "num_train_epochs": 1,
        "max_completion_length": max(map(len, levels.paths)),
    }
    trainer = _TokenizedRLOO(
        model=PeftModel.from_pretrained(plan.source.load(), supervised, is_trainable=True),
        reward_funcs=calibration,
        args=arguments(RLOOConfig, plan, **settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=plan.tokenizer,
    )
    fit(trainer)
    if "ref" in trainer.model.peft_config:  # RLOO's frozen copy of the supervised adapter
        trainer.model.delete_adapter("ref")
    save(trainer, plan, folder)
