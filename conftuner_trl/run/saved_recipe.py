"""The settings for using an adapter that is already trained, or for going on with a stored run."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from conftuner_trl.distributed import print_main
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.hub.metadata import check_base_is_known, dtype_to_keep, read_metadata, spec_of
from conftuner_trl.hub.run_folder import RunFolder
from conftuner_trl.migrations import kept_settings
from conftuner_trl.models.loading import ModelSource
from conftuner_trl.models.precision import device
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
    manifest, given = RunFolder(adapter).read(), overridden({}, overrides)
    if manifest:
        settings = {key: value for key, value in manifest["recipe"].items() if key not in _OF_THAT_RUN}
    else:
        source = saved["base_model"]
        settings = {key: source[key] for key in source if key in ModelSource.__dataclass_fields__}
        settings["chat_template_kwargs"] = json.dumps(saved["prompt"]["chat_template_kwargs"])
    if not (saved["has_starting_adapter"] and manifest):  # otherwise the recipe names the adapter that it started from
        settings |= {key: saved["base_model"][key] for key in ("model_name_or_path", "model_revision")}
        if saved["has_starting_adapter"] and "model_name_or_path" not in given:
            print_main("`base` lacks the adapter that this one started from. Name that as --model_name_or_path.")
    settings |= {
        "adapter": adapter,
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
    if "model_name_or_path" not in given:
        check_base_is_known(adapter, saved, "--model_name_or_path")
    if changed.get("eval_data") != settings.get("eval_data") and "labels" not in given:
        # The run's file of labels was for its own rows.
        stale = ("labels", "join", "only_labels", "correct_column") if settings.get("labels") else ()
        changed = overridden({key: value for key, value in settings.items() if key not in stale}, overrides)
    prompt, asks = spec_of(saved).prompt, False
    if not prompt.from_application and "system_prompt" not in given:
        # A model that is not asked states a percentage, and another kind of number has to be asked for. Its word is the
        # one nearest that percentage, which ranks its answers where a word that it is asked for doesn't.
        asks = prompt.asks_for_confidence or changed["confidence_scale"] not in (prompt.scale, "words")
        if asks and not prompt.asks_for_confidence:
            changed["system_prompt"] = prompt.instruction or "Answer the question."
        elif prompt.instruction is None:
            changed["system_prompt"] = "none"
    return _in_dtype(replace(recipe_of(changed, adapter), asks_for_confidence=asks), dtype_to_keep(saved))


def as_begun(recipe: Recipe, manifest: dict[str, Any], folder: Path) -> Recipe:
    """The recipe with what the stored run was begun with, where another release or another CPU would differ."""
    asks = recipe.asks_for_confidence or manifest["format_version"] == 1
    if kept := kept_settings(manifest):
        print_main(f"The run in {folder} is from an earlier release, and keeps {json.dumps(kept)}.")
        recipe = recipe_of(recipe.given | kept, folder.name)
    is_on_cpu = device().type == manifest.get("launch", {}).get("device") == "cpu"
    was_by_default = is_on_cpu and not manifest["resolved_recipe"].get("dtype")
    return _in_dtype(replace(recipe, asks_for_confidence=asks), manifest["dtype"] if was_by_default else None)


def _in_dtype(recipe: Recipe, dtype: str | None) -> Recipe:
    """The recipe with that dtype in place of the device's own, unless it names one."""
    return replace(recipe, model=replace(recipe.model, dtype=recipe.model.dtype or dtype))
