"""What a run asks of a baseline, and what LACIE and SaySelf share for running another of TRL's trainers."""

from dataclasses import fields
from typing import Any

from transformers import TrainingArguments

from conftuner_trl.compat import one_gpu_per_process
from conftuner_trl.distributed import run_on_main
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.hub.metadata import write_spec
from conftuner_trl.run.evaluator import RecordsByMethod
from conftuner_trl.run.stages import Run
from conftuner_trl.trainer.checkpoints import last_checkpoint
from conftuner_trl.wings import find

_BASELINES = {"ensemble": "ensemble:Ensemble", "lacie": "lacie:Lacie", "sayself": "sayself:SaySelf"}


class Baseline:
    """A run calls `prepare`, `train` and `evaluate`, in that order. A baseline samples and grades replies of its own.

    Attributes:
        trains: whether it saves an adapter.
    """

    trains = True

    def prepare(self, run: Run) -> None:
        """Load whatever else training needs, so that a lack shows before hours of answering."""

    def train(self, run: Run) -> None:
        """Train an adapter, and end with `train_and_save`. It must be able to resume in the run's folder."""

    def evaluate(self, run: Run, untuned: dict[str, RecordsByMethod]) -> dict[str, RecordsByMethod]:
        """Add this baseline's records to the `untuned` ones of each evaluation set."""
        return run.compare(untuned)

    def cost(self, run: Run) -> tuple[int, int]:
        """How many replies it generates for each training question, and for each question that it is later asked."""
        return run.recipe.paper.num_samples, 1


def get_baseline(name: str) -> Baseline:
    """A new instance of the baseline with that name. Only its own trainer is imported."""
    if name not in _BASELINES:
        raise ConfTunerError(f"Unknown method {name!r}. Choose one of: conftuner, {', '.join(_BASELINES)}.")
    return find(f"paper.{_BASELINES[name]}")()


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


def train_and_save(trainer: Any, run: Run) -> None:
    """Train from the last checkpoint, and save the adapter with the metadata that TRL's trainers don't write."""
    trainer.train(resume_from_checkpoint=last_checkpoint(trainer.args))
    if "ref" in trainer.model.peft_config:  # TRL's frozen copy of the adapter that training started from
        trainer.model.delete_adapter("ref")
    run.save(trainer)
    run_on_main(lambda: write_spec(run.folder.path, trainer.model, run.spec))
