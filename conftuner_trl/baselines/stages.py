"""Run another of TRL's trainers with a recipe's settings."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from transformers import TrainingArguments

from ..adapter_file import write_adapter_file
from ..checkpoints import saving
from ..config import one_gpu_per_process
from ..distributed import on_main
from ..plan import Plan
from ..records import Record, read_own_records, write_records
from ..run_folder import RunFolder


def arguments(kind: Any, plan: Plan, **own: Any) -> Any:
    """A config of that `kind`, with the keys that the recipe gives and all trainers share."""
    training = plan.recipe.training
    shared = {option.name for option in fields(TrainingArguments)}.intersection(plan.recipe.given)
    settings = {key: plan.recipe.given[key] for key in shared} | {"push_to_hub": False, "eval_strategy": "no"}
    settings |= {key: getattr(training, key) for key in ("output_dir", "use_cpu", "bf16", "dataloader_pin_memory")}
    args = kind(**settings | own)
    one_gpu_per_process(args)
    return args


def fixed_rows(folder: RunFolder, name: str, build: Callable[[], list[Record]]) -> list[Record]:
    """A stage's training rows, built once: a resumed run must meet the rows that its checkpoint was trained on."""
    path = folder.records_path(f"{name}_tokens")
    if not on_main(path.exists):
        rows = build()
        on_main(lambda: write_records(path, rows))
    return on_main(lambda: read_own_records(path))


def save(trainer: Any, plan: Plan, folder: RunFolder) -> None:
    with saving(folder.path):
        trainer.save_model(str(folder.path))
    on_main(lambda: write_adapter_file(folder.path, trainer.model, plan.train[0].prompt, plan.usage()))
    trainer.accelerator.free_memory()
