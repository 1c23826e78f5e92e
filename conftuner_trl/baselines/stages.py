"""Run another of TRL's trainers with a recipe's settings."""

from dataclasses import fields
from typing import Any

from transformers import TrainingArguments

from ..adapter import write_adapter_file
from ..distributed import on_main
from ..plan import Plan
from ..run_folder import RunFolder
from ..training import saving


def arguments(kind: Any, plan: Plan, **own: Any) -> Any:
    """A config of that `kind`, with the keys that the recipe gives and all trainers share."""
    training = plan.recipe.training
    shared = {option.name for option in fields(TrainingArguments)}.intersection(plan.recipe.given)
    settings = {key: plan.recipe.given[key] for key in shared} | {"push_to_hub": False, "eval_strategy": "no"}
    settings |= {key: getattr(training, key) for key in ("output_dir", "use_cpu", "bf16", "dataloader_pin_memory")}
    return kind(**settings | own)


def save(trainer: Any, plan: Plan, folder: RunFolder) -> None:
    with saving(folder.path):
        trainer.save_model(str(folder.path))
    on_main(lambda: write_adapter_file(folder.path, trainer.model, plan.train[0].prompt, preserve_answers=False))
    trainer.accelerator.free_memory()
