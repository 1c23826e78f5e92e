"""An attention implementation that hands each layer's work to the layout of the batch."""

import logging
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from conftuner_trl.compat import attention_implementation, takes_custom_attention

logger = logging.getLogger(__name__)
_NAME = "conftuner"
ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
# Every batch has a shape of its own, and cuDNN's attention would make a new plan for each.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Layout(Protocol):
    """How the tokens of a batch are arranged, and so which of them each may attend to."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """Take [batch, heads, tokens, size] states and return [batch, tokens, heads, size]."""


def sdpa(query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor | None) -> Tensor:
    """torch's attention, which adds up in float32 whatever the states' precision. Without a mask, it is causal."""
    with sdpa_kernel(_KERNELS):
        return scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale)


def as_additive(sees: Tensor, dtype: torch.dtype) -> Tensor:
    """A boolean mask as one to add to the scores, which SDPA would otherwise make again in each layer."""
    return torch.full_like(sees, -torch.inf, dtype=dtype).masked_fill_(sees, 0)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, layout: Layout | None = None, **kwargs: Any
) -> tuple[Tensor, None]:
    if layout is None:
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    query, key = query.to(value.dtype), key.to(value.dtype)
    return layout.attend(module.layer_idx, query, key, value, scale, kwargs.get("sliding_window")), None


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, sdpa_mask)


def forward(model: Any, layout: Layout, tokens: Tensor, positions: Tensor, keep: Tensor | int, **kwargs: Any) -> Tensor:
    """The logits at the `keep` positions."""
    # transformers passes a 4-D mask through untouched, which saves it building one that the layout would ignore.
    no_mask = tokens.new_ones((1, 1, 1, 1), dtype=torch.bool)
    inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": no_mask}
    return model(**inputs, layout=layout, logits_to_keep=keep, use_cache=False, **kwargs).logits


def enable_layouts(model: Any) -> bool:
    """Let the model take layouts, or say once why it can't. Ordinary calls go on to SDPA as before."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if attention_implementation(model.config) != _NAME:
        if obstacle := _obstacle(model):
            _say_once(f"Using padded batches, which are slower: {obstacle}.")
            return False
        model.set_attn_implementation(_NAME)
    return attention_implementation(model.config) == _NAME


def _obstacle(model: Any) -> str | None:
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


@cache
def _say_once(message: str) -> None:
    logger.warning(message)
