"""How much work a pass takes on at once. On CUDA that follows the card's free memory, and elsewhere it is fixed."""

from typing import Any

import torch

from conftuner_trl.engine.attention import ATTENTION_LAYERS

# The new tokens in a pass without gradients, the tokens in a decoding cache, and the rows that are decoded at once.
PASS_TOKENS, CACHED_TOKENS, DECODED_ROWS = 1_024, 32_768, 128
# On CUDA, a decoding step costs the same Python time for any number of rows, so it takes as many as fit, up to this.
_MOST_PASS_TOKENS, _MOST_DECODED_ROWS = 16_384, 1_024
# The shares of the free memory for a pass, for the cache, and for each kind of state that is kept for a rating.
_PASS_SHARE, _CACHE_SHARE, _STATE_SHARE = 0.25, 0.4, 0.1
# Logits, their log-softmax and its exponential, in float32.
_BYTES_PER_LOGIT = 12


def free_bytes(device: torch.device) -> int | None:
    """What a CUDA card has free, with what torch holds but doesn't use. None for any other device."""
    if device.type != "cuda":
        return None
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def pass_tokens(model: Any) -> int:
    """How many new tokens a pass without gradients takes at once."""
    if (free := free_bytes(model.device)) is None:
        return PASS_TOKENS
    each = _BYTES_PER_LOGIT * model.config.get_text_config().vocab_size + _key_value_bytes(model)
    return max(1, min(_MOST_PASS_TOKENS, int(_PASS_SHARE * free / each)))


def cached_tokens(model: Any) -> int:
    """How many tokens' keys and values decoding may hold."""
    if (free := free_bytes(model.device)) is None:  # a model with few attention layers has room for more
        return CACHED_TOKENS * model.config.get_text_config().num_hidden_layers // _attention_layers(model)
    return int(_CACHE_SHARE * free / _key_value_bytes(model))


def decoded_rows(model: Any) -> int:
    """How many rows are decoded at once, if the cache has room for them."""
    return DECODED_ROWS if free_bytes(model.device) is None else min(_MOST_DECODED_ROWS, pass_tokens(model))


def state_bytes(device: torch.device, most: int) -> int:
    """How many bytes of states to keep on the model's device between generating replies and rating them."""
    return most if (free := free_bytes(device)) is None else min(most, int(_STATE_SHARE * free))


def _attention_layers(model: Any) -> int:
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    return max(1, sum(kind in ATTENTION_LAYERS for kind in kinds))


def _key_value_bytes(model: Any) -> int:
    """The bytes that one token's keys and values take, over all attention layers."""
    config = model.config.get_text_config()
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    return _attention_layers(model) * 2 * heads * size * model.dtype.itemsize
