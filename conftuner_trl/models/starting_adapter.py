"""Train on top of a user's own LoRA, the *starting adapter*, and save the two as one.

It can't be merged into 4-bit weights without loss, so each of its factors stays beside its linear layer, as a buffer.
To PEFT and to the trainer the result is a plain model. Two LoRAs add up to one whose factors are theirs side by side.
"""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import linear, pad
from transformers.utils import find_adapter_config_file

from conftuner_trl.errors import ConfTunerError, is_out_of_memory
from conftuner_trl.storage import read_json, write_json

MERGE_FIRST = "Merge it with merge_and_unload(), save that model with its tokenizer, and start from that folder."
# The settings under which a LoRA is more than two factors beside each of some linear layers.
_NOT_PLAIN = ("use_dora", "lora_bias", "alora_invocation_tokens", "target_parameters", "layer_replication")


def adapter_settings(name: str, revision: str | None) -> dict[str, Any] | None:
    """The content of adapter_config.json, if the folder or Hub repository holds an adapter and no whole model."""
    with suppress(OSError, ValueError):  # loading it as a model gives the better error
        if not any(Path(name).glob("model*.safetensors")) and (
            path := find_adapter_config_file(name, revision=revision)
        ):
            return read_json(Path(path))
    return None


def load_starting_adapter(model: Any, name: str, revision: str | None) -> Any:
    """The model with that adapter built in."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(?s).*missing adapter keys")  # PEFT would leave those layers untrained
        try:
            adapted = PeftModel.from_pretrained(model, name, revision=revision, torch_device=str(model.device))
        except (UserWarning, ValueError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise ConfTunerError(
                f"The layers of {name} don't match those of its base model, as {type(model).__name__} loads it. "
                f"{MERGE_FIRST} ({str(error).strip():.200})"
            ) from error
    return build_in(adapted)


def build_in(adapted: PeftModel) -> Any:
    """Its base model, which now computes what the `PeftModel` did."""
    layers = [module for module in adapted.modules() if isinstance(module, LoraLayer)]
    config, name = adapted.active_peft_config, adapted.active_adapter
    odd = [key for key in (*_NOT_PLAIN, "modules_to_save", "trainable_token_indices") if getattr(config, key, None)]
    odd += ["bias"] * (getattr(config, "bias", "none") != "none") + ["several adapters"] * (
        len(adapted.peft_config) > 1
    )
    odd += ["init_lora_weights"] * (getattr(config, "init_lora_weights", True) not in (True, False, "gaussian", "eva"))
    if not layers or any(layer.merged or not isinstance(layer.get_base_layer(), torch.nn.Linear) for layer in layers):
        odd.append("layers other than an unmerged LoRA's on linear modules")
    if odd:
        raise ConfTunerError(f"The starting adapter has {odd[0]}, so a new one can't be joined to it. {MERGE_FIRST}")
    for layer in layers:
        base, a, b = layer.get_base_layer(), layer.lora_A[name].weight, layer.lora_B[name].weight
        base.register_buffer("starting_a", a.detach().float(), persistent=False)
        base.register_buffer("starting_b", b.detach().float() * layer.scaling[name], persistent=False)
        base.register_forward_hook(_add_factors)
    return adapted.unload()


def _add_factors(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    added = linear(linear(inputs[0].to(layer.starting_a.dtype), layer.starting_a), layer.starting_b)
    return (output + added).to(output.dtype)


def starting_layers(model: Any) -> dict[str, Any]:
    """The linear layers that a starting adapter is built into, by their names in the base model."""
    named = (model.get_base_model() if isinstance(model, PeftModel) else model).named_modules()
    return {name.removesuffix(".base_layer"): layer for name, layer in named if hasattr(layer, "starting_a")}


def check_can_be_joined(config: Any) -> None:
    """Refuse a new adapter that couldn't be saved as one with a starting adapter."""
    keys = (*_NOT_PLAIN, "rank_pattern", "alpha_pattern")
    if not isinstance(config, LoraConfig) or any(getattr(config, key) for key in keys):
        raise ConfTunerError(
            "Only a plain LoRA of one rank, which acts on every token, can be trained on top of an adapter. That rules "
            "out a rater, a verifier, preserve_answers and the baselines. Yours can be the base model instead. "
            + MERGE_FIRST
        )


def join_saved(folder: Path, model: PeftModel) -> None:
    """Add the model's starting adapter to the adapter that was just saved in `folder`, whose ranks come first."""
    weights_path, config_path = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    weights, config, layers = load_file(weights_path), read_json(config_path), starting_layers(model)
    rank, scaling = config["r"], config["lora_alpha"] / config["r"] ** (0.5 if config["use_rslora"] else 1)
    total = rank + max(len(layer.starting_a) for layer in layers.values())
    own = [key.removeprefix("base_model.model.").partition(".lora_A.")[0] for key in weights if ".lora_A." in key]
    names = sorted({*own, *layers})
    for name in names:
        for factor, buffer in (("A", "starting_a"), ("B", "starting_b")):
            key, theirs = f"base_model.model.{name}.lora_{factor}.weight", getattr(layers.get(name), buffer, None)
            parts = []  # each as [rank, features]
            if key in weights:
                parts.append(weights[key].float() if factor == "A" else weights[key].float().T)
            if theirs is not None:
                parts.append(theirs.float().cpu() if factor == "A" else theirs.float().cpu().T / scaling)
            before = 0 if key in weights else rank
            joined = pad(torch.cat(parts), (0, 0, before, total - before - sum(map(len, parts))))
            weights[key] = (joined if factor == "A" else joined.T).contiguous()
    save_file(weights, weights_path, {"format": "pt"})
    unset = dict.fromkeys(["layers_to_transform", "layers_pattern", "exclude_modules"])
    sizes = {"r": total, "lora_alpha": scaling * total, "use_rslora": False}
    write_json(config_path, config | unset | sizes | {"target_modules": names})


def resume_own_ranks(model: PeftModel) -> None:
    """Let the new adapter load a checkpoint that `join_saved` wrote, by taking only its own ranks."""

    def cut(factor: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        if (key := f"{prefix}weight") in state and state[key].dim() == 2:
            state[key] = state[key][: factor.out_features, : factor.in_features]

    for layer in (module for module in model.modules() if isinstance(module, LoraLayer)):
        for factor in (*layer.lora_A.values(), *layer.lora_B.values()):
            factor.register_load_state_dict_pre_hook(cut)
