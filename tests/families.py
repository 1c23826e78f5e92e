"""A tiny random model of each family that is tested, in the form that its checkpoints have."""

import torch
from conftest import tiny_model
from transformers import AutoConfig, AutoModelForImageTextToText

TEXT = {
    "llama": {},
    "mistral": {},
    "qwen2": {},
    "qwen3": {},
    "phi3": {},
    "granite": {},
    "olmo2": {},
    "olmo3": {"sliding_window": 16},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 16},
    "qwen2_moe": {"num_experts": 4, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 64},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2},
}
WITH_VISION = {
    "qwen3_5": (
        {
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
        {"depth": 1, "num_heads": 2, "out_hidden_size": 64},
    ),
    "mistral3": (
        {"model_type": "ministral3"},
        {"model_type": "pixtral", "num_hidden_layers": 4, "num_attention_heads": 2, "head_dim": 32},
    ),
    "gemma4": (
        {
            "sliding_window": 16,
            "layer_types": ["sliding_attention", "full_attention"] * 3,
            "num_hidden_layers": 6,
            "num_kv_shared_layers": 2,
            "global_head_dim": 32,
            "pad_token_id": 0,
            "hidden_size_per_layer_input": 16,
            "vocab_size_per_layer_input": 512,
        },
        {"num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32},
    ),
    "gemma3": (
        {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"] * 2},
        {"num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 28, "patch_size": 14},
    ),
}
FAMILIES = [*TEXT, *WITH_VISION]


def tiny_family(name, tokenizer):
    sizes = {"hidden_size": 64, "head_dim": 16, "pad_token_id": None}
    if name in TEXT:
        return tiny_model(
            tokenizer, name, **sizes, **TEXT[name], **{"moe_intermediate_size": 64} if "moe" in name else {}
        )
    text, vision = WITH_VISION[name]
    sizes |= {"intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "initializer_range": 0.2}
    config = AutoConfig.for_model(
        name, text_config=sizes | tokens | text, vision_config={"hidden_size": 64, "intermediate_size": 64} | vision
    )
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config).eval()
