"""Run another of TRL's trainers with a recipe's settings."""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from conftuner_trl.artifacts.metadata import write_spec
from conftuner_trl.artifacts.reloading import Outputs
from conftuner_trl.artifacts.run_folder import RunFolder
from conftuner_trl.compat import one_gpu_per_process
from conftuner_trl.distributed import run_on_main
from conftuner_trl.experiment.experiment import Experiment
from conftuner_trl.methods.saved_adapter import save_adapter
from conftuner_trl.storage import read_own_records, write_records


def arguments(kind: Any, training: TrainingArguments, given: dict[str, Any], **own: Any) -> Any:
    """A config of that `kind`, with the keys that the recipe has `given` and that all trainers share."""
    shared = {option.name for option in fields(TrainingArguments)}.intersection(given)
    settings = {key: given[key] for key in shared} | {"push_to_hub": False, "eval_strategy": "no"}
    settings |= {
        key: getattr(training, key) for key in ("output_dir", "use_cpu", "bf16", "fp16", "dataloader_pin_memory")
    }
    args = kind(**settings | own)
    one_gpu_per_process(args)
    return args


def fixed_rows(folder: RunFolder, name: str, build: Callable[[], list[Any]]) -> list[Any]:
    """A stage's training rows, built once: a resumed run must meet the rows that its checkpoint was trained on."""
    path = folder.records_path(name)
    if not run_on_main(path.exists):
        rows = build()
        run_on_main(lambda: write_records(path, rows))
    return run_on_main(lambda: read_own_records(path))


def save(trainer: Any, experiment: Experiment, folder: Path) -> Outputs:
    """`save_adapter`, for a trainer that doesn't write our metadata itself."""
    outputs = save_adapter(trainer, experiment, folder)
    run_on_main(lambda: write_spec(folder, trainer.model, experiment.spec))
    return outputs
