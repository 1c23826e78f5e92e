"""The settings for using an adapter that is already trained."""

import json
from collections.abc import Sequence
from pathlib import Path

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.hub.metadata import check_base_is_known, read_metadata
from conftuner_trl.hub.run_folder import RunFolder
from conftuner_trl.models.loading import ModelSource
from conftuner_trl.run.recipe import Recipe, recipe_of
from conftuner_trl.run.recipe_file import overridden

_OF_THAT_RUN = (
    *("output_dir", "overwrite_output_dir", "push_to_hub", "resume_from_checkpoint", "deepspeed", "fsdp"),
    *("probe_init", "format_weight", "answer_kl_weight", "answer_loss_weight"),
)


def load_saved(adapter: str, overrides: Sequence[str], job: str) -> Recipe:
    """The run's own recipe if `adapter` is a run's folder, else what the adapter carries. `overrides` win."""
    saved = read_metadata(adapter)
    if not saved["is_adapter"]:
        raise ConfTunerError(f"{adapter} is a whole model. Give the adapter that it was made from.")
    manifest = RunFolder(adapter).read()
    if manifest:
        settings = {key: value for key, value in manifest["recipe"].items() if key not in _OF_THAT_RUN}
    else:
        source = saved["base_model"]
        settings = {key: source[key] for key in source if key in ModelSource.__dataclass_fields__}
        settings["chat_template_kwargs"] = json.dumps(saved["prompt"]["chat_template_kwargs"])
    settings |= {
        "adapter": adapter,
        "model_name_or_path": saved["base_model"]["model_name_or_path"],
        "model_revision": saved["base_model"]["model_revision"],
        "confidence_scale": saved["prompt"]["scale"],
        "black_box": saved["black_box"],
        "preserve_answers": saved["preserve_answers"],
        "output_dir": f"{Path(adapter).resolve() if Path(adapter).is_dir() else 'runs/' + Path(adapter).name}-{job}",
    }
    if "template" in saved["prompt"]:
        settings |= {
            "own_prompt": True,
            "rated_parts": "sentences" if saved["rated_parts"] == "sentences" else None,
            "user_template": saved["prompt"]["template"],
        }
    changed = overridden(settings, overrides)
    if "model_name_or_path" not in overridden({}, overrides):
        check_base_is_known(adapter, saved, "--model_name_or_path")
    if changed.get("eval_data") != settings.get("eval_data") and "labels" not in overridden({}, overrides):
        # The run's file of labels was for its own rows.
        stale = ("labels", "join", "only_labels", "correct_column") if settings.get("labels") else ()
        changed = overridden({key: value for key, value in settings.items() if key not in stale}, overrides)
    if saved["prompt"]["instruction"] is None and "system_prompt" not in overridden({}, overrides):
        # A general model states a percentage unasked, and another kind of number has to be asked for. Its word is
        # the one nearest that percentage, which ranks its answers where a word that it is asked for doesn't.
        is_usual = changed["confidence_scale"] in (saved["prompt"]["scale"], "words")
        changed["system_prompt"] = "none" if is_usual else "Answer the question."
    return recipe_of(changed, adapter)
