"""The end of a method's training: save the adapter, and check that what was saved is the model that was trained."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from conftuner_trl.distributed import gather_from_each
from conftuner_trl.hub.metadata import read_metadata
from conftuner_trl.hub.reloading import Outputs, check_reloaded, outputs_of, source_on_card
from conftuner_trl.run.experiment import Experiment
from conftuner_trl.storage import saving

# The keys of `model_init_kwargs` that say how to reach the weights or where to put them, and can't change them.
_ACCESS = {"token", "cache_dir", "local_files_only", "proxies", "device_map", "max_memory", "offload_folder"}


def save_adapter(trainer: Any, experiment: Experiment, folder: Path) -> Outputs:
    """Save the trainer's adapter and free its optimizer. Returns the trained model's outputs, for `check_adapter`."""
    training = experiment.recipe.training
    model = trainer.model_wrapped if training.shards_weights else trainer.model
    with trainer.accelerator.autocast():
        outputs = outputs_of(model, experiment.spec, experiment.encoder, training.compute_dtype)

    def save() -> None:
        with saving(folder):
            trainer.save_model(str(folder))

    gather_from_each(save)
    trainer.accelerator.free_memory()
    return outputs


def check_adapter(trained: Outputs, experiment: Experiment, folder: Path) -> None:
    """Fail unless the saved adapter, loaded as its card says, gives the `trained` outputs.

    The caller must have let go of its trainer, or the weights are in memory twice.
    """
    experiment.base.unload()
    used = experiment.source
    given = used.model_init_kwargs or {}
    unsaid = sorted(given.keys() - _ACCESS) + (["attn_implementation"] if used.attn_implementation else [])
    advice = (
        f"Training loaded the base model with {', '.join(unsaid)}, and the card doesn't. Train without that, or on a "
        "copy of the base model that is saved with it."
        if unsaid
        else "The saved files lack something that training changed, or they or the base model's have changed since."
    )

    def check() -> None:
        source = replace(
            source_on_card(str(folder), read_metadata(str(folder))),
            trust_remote_code=used.trust_remote_code,
            model_init_kwargs={key: given[key] for key in given.keys() & _ACCESS},
        )
        check_reloaded(trained, source, f"The adapter in {folder}", advice)

    gather_from_each(check)
