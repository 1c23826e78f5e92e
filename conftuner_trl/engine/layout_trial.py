"""Decide whether a model can take packed batches, by trying a few rows both ways."""

import logging
import random
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from conftuner_trl.compat import attention_implementation, takes_custom_attention
from conftuner_trl.engine.attention import ATTENTION_LAYERS, NAME
from conftuner_trl.engine.packing import Packed, TokenTree
from conftuner_trl.errors import is_out_of_memory

logger = logging.getLogger(__name__)
_PREFIX_LENGTH, _ROW_LENGTHS = 5, (11, 4)
# How far the logits may differ, relative to their spread: in float32, and where weights or sums are rounded.
_TOLERANCE, _ROUNDED_TOLERANCE = 0.005, 0.1
_padded_models: WeakSet[Any] = WeakSet()


def enable_layouts(model: Any) -> bool:
    """Switch the model to attention for packed batches, or warn once and return False. Other calls still use SDPA."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    untried = attention_implementation(model.config) != NAME and model not in _padded_models
    if untried and (obstacle := _obstacle(model) or _try_packing(model)):
        logger.warning(f"Using padded batches, which are slower: {obstacle}.")
        _padded_models.add(model)
    return attention_implementation(model.config) == NAME


def _obstacle(model: Any) -> str | None:
    """What rules packing out, where a few short rows would not show it."""
    config = model.config.get_text_config()
    name = type(model).__name__
    if attention_implementation(config) != "sdpa":
        return f"sharing the prompt needs attn_implementation sdpa, not {attention_implementation(config)}"
    other_layers = set(getattr(config, "layer_types", None) or ()) - ATTENTION_LAYERS
    if other_layers or not takes_custom_attention(model) or config is not model.config:
        return f"{name} is not a plain stack of attention layers"
    for option in ("attn_logit_softcapping", "num_kv_shared_layers", "attention_dropout", "attention_chunk_size"):
        if getattr(config, option, None):
            return f"{name} sets {option}"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return f"{name}'s position encoding depends on the length of the batch"
    return None


class _Trial(Packed):
    """A packed batch that notes whether any layer tells it of a sliding window."""

    has_window = False

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        self.has_window |= window is not None
        return super().attend(layer, query, key, value, scale, window)


@torch.no_grad()
def _try_packing(model: Any) -> str | None:
    """Switch the model to our attention if packed rows get the logits that they get alone. If not, say how."""
    config, name, modes = model.config, type(model).__name__, {module: module.training for module in model.modules()}
    rng = random.Random(0)
    prefix, *rows = (rng.choices(range(config.vocab_size // 2), k=n) for n in (_PREFIX_LENGTH, *_ROW_LENGTHS))
    model.eval()
    inputs = (torch.tensor([prefix + row], device=model.device) for row in rows)
    alone = torch.cat([model(input_ids=ids, use_cache=False).logits[0, len(prefix) :] for ids in inputs]).float()
    model.set_attn_implementation(NAME)
    trial, failure = _Trial(prefix, list(map(TokenTree, rows)), model.device), None
    try:
        gap = (trial.run(model, [range(len(row)) for row in rows]) - alone).norm()
    except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        failure = f"{name} fails on packed rows ({error})"
    else:
        is_rounded = model.dtype != torch.float32 or torch.is_autocast_enabled(model.device.type)
        tolerance = _ROUNDED_TOLERANCE if is_rounded or getattr(model, "is_quantized", False) else _TOLERANCE
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
        if not gap <= tolerance * (alone - alone.mean(-1, keepdim=True)).norm():
            failure = f"{name} gives other logits for packed rows than for padded ones"
        elif getattr(config, "sliding_window", None) and "sliding_attention" in kinds and not trial.has_window:
            failure = f"{name} applies its sliding window through the mask alone"
    if failure:
        model.set_attn_implementation("sdpa")
    for module, is_training in modes.items():
        module.training = is_training
    return failure
