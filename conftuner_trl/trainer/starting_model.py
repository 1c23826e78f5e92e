"""Settle which model training starts from, and refuse one whose saved files would not be what was trained."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from safetensors import safe_open
from transformers.utils import cached_file

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.models.loading import ModelSource
from conftuner_trl.models.starting_adapter import build_in

# A merged LoRA changes every entry of a matrix, so a corner is enough to compare.
_CORNER = slice(8), slice(8)


def with_any_adapter_built_in(model: Any, peft_config: Any, args: Any) -> Any:
    """The model to give TRL: if a new adapter is to go on top of the user's, a plain one with theirs built in."""
    if isinstance(model, str):
        given = dict(args.model_init_kwargs or {})
        revision, trusted = given.pop("revision", None), args.trust_remote_code
        source = ModelSource(model, revision, trust_remote_code=trusted, model_init_kwargs=given).behind_any_adapter()
        if not source.starting_adapter:
            return model
        args.model_init_kwargs = {"revision": source.model_revision} if source.model_revision else None
        return source.load()
    if peft_config and isinstance(model, PeftModel):
        return build_in(model)
    if peft_config and any(isinstance(module, LoraLayer) for module in model.modules()):
        raise ConfTunerError("The model holds an adapter, and is no PeftModel. Load it with PeftModel.from_pretrained.")
    return model


def check_base_is_as_stored(model: Any, revision: str | None) -> None:
    """An adapter is saved with only its base model's name, so that model's matrices must be those in its files.

    Quantised matrices, and those that transformers renames as it loads them, can't be compared.
    """
    if getattr(getattr(model, "active_peft_config", None), "init_lora_weights", True) not in (True, False, "gaussian"):
        return  # PiSSA and its like change the matrices, and do so again when the adapter is loaded
    name, folder = model.config.name_or_path, None
    with suppress(OSError, ValueError):  # a model that was built from a config has no files
        folder = Path(cached_file(name, "config.json", revision=revision, local_files_only=True) or "").parent
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    matrices = {
        key.replace(".base_layer", ""): weight
        for key, weight in base.named_parameters()
        if type(weight) is torch.nn.Parameter and weight.dim() == 2 and not weight.is_meta
    }
    for file in sorted(folder.glob("model*.safetensors")) if name and folder else ():
        with safe_open(file, "pt") as stored:
            for key in matrices.keys() & set(stored.keys()):
                weight, part = matrices[key], stored.get_slice(key)
                if part.get_shape() == list(weight.shape) and _differs(weight[_CORNER], part[_CORNER]):
                    raise ConfTunerError(
                        f"The model's weights are no longer those of {name}, as after merge_and_unload(), and an "
                        "adapter would be saved for the wrong ones. Save the model with save_pretrained, load it from "
                        "that folder, and train on that."
                    )


def _differs(loaded: torch.Tensor, stored: torch.Tensor) -> bool:
    """Whether they differ by more than rounding to half precision on the way explains."""
    loaded = loaded.detach().cpu()
    dtypes = (loaded.dtype, torch.bfloat16, torch.float16)
    return stored.dtype in (*dtypes, torch.float32) and not any(
        stored.to(dtype).to(loaded.dtype).equal(loaded) for dtype in dtypes
    )


def check_is_trainable(model: Any) -> None:
    """Refuse a model with nothing to train, or whose adapter would not be the one in the root of the saved folder."""
    if (names := list(getattr(model, "peft_config", ["default"]))) != ["default"]:
        raise ConfTunerError(
            f"The model's adapters are named {', '.join(names)}, and only one, named `default`, can be trained and "
            "saved. Merge any others into the model, save it, and load it from that folder."
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ConfTunerError(
            "The model has no trainable parameter. Give a peft_config, or load your adapter with is_trainable=True."
        )
