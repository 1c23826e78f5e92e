"""An attention implementation that hands each layer's work to the layout of the batch."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "conftuner"
ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Layout(Protocol):
    """How the tokens of a batch are arranged, and so which of them each may attend to."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """Take [batch, heads, tokens, size] states and return [batch, tokens, heads, size]."""


def without_cudnn() -> Any:
    """A context or decorator. Every batch has a shape of its own, and cuDNN's attention would make a plan for each."""
    return sdpa_kernel(_KERNELS)


def sdpa(query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor | None) -> Tensor:
    """torch's attention, which adds up in float32 whatever the states' precision. Without a mask, it is causal."""
    with without_cudnn():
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


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, sdpa_mask)


def forward(model: Any, layout: Layout, tokens: Tensor, positions: Tensor, keep: Tensor | int, **kwargs: Any) -> Tensor:
    """Run the model on `tokens`, attending as `layout` says, and return the logits at the `keep` positions."""
    # transformers passes a 4-D mask through untouched, which saves it building one that the layout would ignore.
    no_mask = tokens.new_ones((1, 1, 1, 1), dtype=torch.bool)
    inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": no_mask}
    return model(**inputs, layout=layout, logits_to_keep=keep, use_cache=False, **kwargs).logits
