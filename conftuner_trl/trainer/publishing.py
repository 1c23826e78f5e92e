"""Save a trainer's model with our files and our card, and upload those alone."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from conftuner_trl.distributed import run_on_main
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.hub.calibration_file import write_calibration
from conftuner_trl.hub.card import write_card
from conftuner_trl.hub.checks import write_checks
from conftuner_trl.hub.drift_baseline import write_drift_baseline
from conftuner_trl.hub.metadata import FILE_NAME, read_metadata, source_of, write_spec
from conftuner_trl.hub.model_files import destination_of, remove_weights_files
from conftuner_trl.models.starting_adapter import join_saved, starting_layers

logger = logging.getLogger(__name__)


class Publishing:
    """Goes before `SFTTrainer` in the bases of `ConfTunerTrainer`, whose attributes it reads."""

    def complete_state_dict(self: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Add the frozen probes, which ZeRO-3 leaves out because it gathers only trainable weights."""
        return self.probes | state_dict

    def save_metadata(self: Any, folder: str) -> None:
        """Write our files and the model card beside the weights, and delete those of any earlier weights."""
        parts = self.spec.parts or ("fields" if any(row.parts for row in self.rows) else None)
        remove_weights_files(folder)
        if starting_layers(self.model):
            join_saved(Path(folder), self.model)
        write_spec(folder, self.model, replace(self.spec, parts=parts), self.data_collator.levels, self.results())
        if self.calibration:
            saved = source_of(folder, read_metadata(folder))
            write_calibration(folder, replace(self.calibration, weights=saved.digests()))
        if self.traffic and self.calibration:
            write_drift_baseline(Path(folder), self.traffic)
        if self.checks:
            write_checks(folder, self.checks)
        write_card(Path(folder), Path(folder), self.args.hub_model_id or folder)

    def create_model_card(self: Any, model_name: str | None = None, *_: Any, **__: Any) -> None:
        """Write the card of the model that is saved in `output_dir`. `save_model` does that too."""
        folder = Path(self.args.output_dir)
        if self.args.should_save and (folder / FILE_NAME).exists():
            write_card(folder, folder, self.args.hub_model_id or model_name or str(folder))

    def push_to_hub(
        self: Any,
        *_: Any,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **__: Any,
    ) -> str:
        """Save and upload the model's own files with a card, and nothing else in `output_dir`. Returns the Hub id."""
        self.save_without_pushing()
        given: dict[str, Any] = {"token": token, "revision": revision, "private": private}
        destination = replace(destination_of(self.args), **{k: v for k, v in given.items() if v is not None})
        return run_on_main(lambda: destination.upload(Path(self.args.output_dir)))

    def push_checkpoint(self: Any, folder: str) -> None:
        """Upload a checkpoint's adapter, if `hub_strategy` asks for that. A failure doesn't stop training."""
        if self.is_world_process_zero() and self.args.hub_strategy != "end":
            try:
                destination_of(self.args).upload(Path(folder))
            except ConfTunerError as error:
                logger.warning(f"Training goes on. {error}")
