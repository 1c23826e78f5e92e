"""The file saved beside an adapter, which holds what is needed to ask it questions."""

from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from transformers.utils import cached_file

from conftuner_trl.adapters.spec import Spec
from conftuner_trl.adapters.variants import variant_of
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.migrations import upgraded_metadata
from conftuner_trl.models.loading import ModelSource, auto_class
from conftuner_trl.models.precision import device
from conftuner_trl.models.starting_adapter import starting_layers
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.prompting.prompts import Prompt
from conftuner_trl.storage import read_json, write_json

FILE_NAME = "conftuner.json"
FORMAT_VERSION = 5
# Only these are taken from the saved file, which may come from anyone.
_LOADING = ("model_revision", "load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type", "use_bnb_nested_quant")


def write_spec(
    folder: str | Path, model: Any, spec: Spec, levels: LevelTree | None = None, results: dict[str, Any] | None = None
) -> None:
    """Write `conftuner.json` for the model that was saved in the folder, with any `results` for its card."""
    prompt = spec.prompt
    quantization = getattr(model.config, "quantization_config", None)
    base = Path(model.config.name_or_path)
    saved: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "prompt": prompt.to_dict(),
        "opening_messages": levels.encoder.fitted(prompt.opening()) if levels else prompt.opening(),
        "preserve_answers": spec.activated,
        "black_box": not spec.writes,
        "max_new_tokens": spec.max_new_tokens,
        "rated_parts": spec.parts,
        "columns": dict(spec.columns),
        "knows_small_talk": spec.knows_small_talk,
        "is_adapter": hasattr(model, "peft_config"),
        "has_starting_adapter": bool(starting_layers(model)),
        "base_model": {
            "model_name_or_path": str(base.resolve()) if base.is_dir() else model.config.name_or_path,
            "model_revision": None if base.is_dir() else _commit(model.config.name_or_path, spec.base_revision),
            "auto_class": auto_class(model.config).__name__,
            "trained_in": str(model.dtype).removeprefix("torch."),
            "load_in_4bit": getattr(quantization, "load_in_4bit", False),
            "load_in_8bit": getattr(quantization, "load_in_8bit", False),
            "bnb_4bit_quant_type": getattr(quantization, "bnb_4bit_quant_type", "nf4"),
            "use_bnb_nested_quant": getattr(quantization, "bnb_4bit_use_double_quant", False),
        },
    }
    if levels and prompt.from_application:  # all that another program needs in order to ask for a rating
        paths = zip(levels.paths, levels.scale.values, strict=True)
        saved |= {"invocation": spec.invocation(levels), "levels": [{"tokens": p, "value": v} for p, v in paths]}
    write_json(Path(folder) / FILE_NAME, saved | ({"results": results} if results else {}))


def _commit(name: str, revision: str | None) -> str | None:
    """The commit that a Hub model was loaded from, which its folder in the cache is named after."""
    config = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config).parent.name if isinstance(config, str) else revision


def read_metadata(name: str) -> dict[str, Any]:
    """The content of conftuner.json, for the model in a folder or on the Hub."""
    try:
        saved = read_json(cached_file(name, FILE_NAME) or Path(name) / FILE_NAME)
    except (OSError, ValueError) as error:
        raise ConfTunerError(
            f"Could not read {FILE_NAME} from {name}. Give the output_dir of a run, or its Hub id. ({error})"
        ) from error
    if saved["format_version"] > FORMAT_VERSION:
        raise ConfTunerError(f"{name} was written by a newer conftuner-trl. Upgrade to open it.")
    return upgraded_metadata(saved)


def local_folder(name: str) -> Path:
    """Where the files that have been read of a model lie: its own folder, or for a Hub id the cache's."""
    return Path(cached_file(name, FILE_NAME) or "").parent


def spec_of(saved: dict[str, Any]) -> Spec:
    """The spec in what `read_metadata` gave."""
    prompt = Prompt.from_dict(saved["prompt"])
    return variant_of(prompt.from_application, saved["rated_parts"])(
        prompt,
        activated=saved["preserve_answers"],
        writes=not saved["black_box"],
        parts=saved["rated_parts"],
        max_new_tokens=saved["max_new_tokens"],
        base_revision=saved["base_model"]["model_revision"],
        columns=saved["columns"],
        knows_small_talk=saved["knows_small_talk"],
    )


def read_optional(name: str, file_name: str, version: int) -> dict[str, Any] | None:
    """A JSON file that an adapter's folder or Hub repository may have, of at most that format version."""
    try:
        path = cached_file(name, file_name)
    except OSError:
        return None
    saved = read_json(path) if path else None
    if saved and saved["format_version"] > version:
        raise ConfTunerError(f"{name} was written by a newer conftuner-trl. Upgrade to open it.")
    return saved


def check_base_is_known(name: str, saved: dict[str, Any], flag: str) -> None:
    """An upload keeps only the name of a base model's folder, which must not be taken for a Hub id."""
    if saved["base_model"].get("is_local"):
        raise ConfTunerError(
            f"{name} was trained on a model in a local folder, {saved['base_model']['model_name_or_path']}. Say where "
            f"that is with {flag}."
        )


def dtype_to_keep(saved: dict[str, Any]) -> str | None:
    """float32, for an adapter that was trained in it and is now on a CPU. bfloat16 would shift its ratings."""
    return "float32" if device().type == "cpu" and saved["base_model"].get("trained_in") == "float32" else None


def source_of(name: str, saved: dict[str, Any], base_model: str | None = None) -> ModelSource:
    """How to load the model at `name`, whose file is `saved`. `base_model` replaces the saved place of its base."""
    if not saved["is_adapter"]:
        return ModelSource(name)
    if not base_model:
        check_base_is_known(name, saved, "--base_model")
    base = saved["base_model"]
    options: dict[str, Any] = {key: base[key] for key in _LOADING} | ({"model_revision": None} if base_model else {})
    options["dtype"] = dtype_to_keep(saved)
    return ModelSource(base_model or base["model_name_or_path"], model_init_kwargs={}, adapter=name, **options)
