"""How much memory each cache and pass may take. On CUDA, all are shares of what the card has free."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

from conftuner_trl.engine.attention import ATTENTION_LAYERS
from conftuner_trl.engine.layers import MOST_PASS_TOKENS, decoder_layers

# In main memory: the new tokens in a pass without gradients, the tokens in a decoding cache, the rows that are decoded
# at once, and the bytes of the probes' sums.
PASS_TOKENS, CACHED_TOKENS, DECODED_ROWS, FITTING_BYTES = 1_024, 32_768, 128, 2**32
# On a card, a decoding step costs the same Python time for any number of rows, so it takes as many as fit, up to this.
_MOST_DECODED_ROWS = 1_024
# The shares of a card's free memory. What is left over is for fragmentation.
_STORE_SHARE, _FROZEN_SHARE, _DECODING_SHARE, _PASS_SHARE = 0.3, 0.15, 0.3, 0.2
# Logits in half precision, and three float32 copies on the way to their entropy.
_BYTES_PER_LOGIT = 14
_free_at_first: WeakKeyDictionary[torch.nn.Module, dict[torch.device, int | None]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Budget:
    """One model's limits.

    Attributes:
        pass_tokens: the new tokens in a pass without gradients, which may read the logits of them all.
        prefill_tokens: those in a pass that reads only each row's last.
        cached_tokens: the tokens whose keys and values decoding may hold.
        decoded_rows: the rows that are decoded at once, if the cache has room for them.
        fitting_bytes: for the teacher's inputs, or the probes' sums. On a card it is decoding's share.
        store_bytes: on a card, for the states that answering leaves. The probes may take it over.
        frozen_bytes: on a card, for the states that the adapter can't change.
    """

    pass_tokens: int
    prefill_tokens: int
    cached_tokens: int
    decoded_rows: int
    fitting_bytes: int
    store_bytes: int | None = None
    frozen_bytes: int | None = None


def free_bytes(device: torch.device) -> int | None:
    """What a CUDA card has free, with what torch holds but doesn't use. None for any other device."""
    if device.type != "cuda":
        return None
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def budget_of(model: Any) -> Budget:
    """The model's limits. They go by what was free when they were first asked for, before any cache had filled."""
    known = _free_at_first.setdefault(decoder_layers(model), {})  # the layers stay when the model is given an adapter
    if model.device not in known:
        known[model.device] = free_bytes(model.device)
    config, free = model.config.get_text_config(), known[model.device]
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    attention_layers = max(1, sum(kind in ATTENTION_LAYERS for kind in kinds))
    if free is None:  # a model with few attention layers has room for more tokens
        cached = CACHED_TOKENS * config.num_hidden_layers // attention_layers
        return Budget(PASS_TOKENS, PASS_TOKENS, cached, DECODED_ROWS, FITTING_BYTES)

    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    key_values = attention_layers * 2 * heads * size * model.dtype.itemsize
    # A token in a pass has its keys and values, and the activations of one layer: some 24 vectors of the model's width.
    in_pass = key_values + 24 * config.hidden_size * model.dtype.itemsize
    pass_tokens, prefill_tokens = (
        max(1, min(MOST_PASS_TOKENS, int(_PASS_SHARE * free / (in_pass + more))))
        for more in (_BYTES_PER_LOGIT * config.vocab_size, key_values)
    )
    return Budget(
        pass_tokens,
        prefill_tokens,
        cached_tokens=int(_DECODING_SHARE * free / key_values),
        decoded_rows=min(_MOST_DECODED_ROWS, pass_tokens),
        fitting_bytes=int(_DECODING_SHARE * free),
        store_bytes=int(_STORE_SHARE * free),
        frozen_bytes=int(_FROZEN_SHARE * free),
    )
