"""A job for a model with random weights, whose replies are words and have lengths like real ones."""

import re
from pathlib import Path
from typing import Any

import torch
from bitsandbytes.functional import quantize_4bit
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, MistralConfig
from workload import make_rows

from conftuner_trl.storage import write_json, write_records

_KEYS = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim vocab_size"
SIZES = {
    name: dict(zip(_KEYS.split(), sizes, strict=True))
    for name, sizes in (("ministral", (36, 4096, 12288, 32, 8, 128, 131_072)), ("tiny", (5, 88, 104, 4, 2, 22, 1024)))
}
# The size of a matrix's output, beside its input's. Sharp attention lets the question change the reply.
_GAINS = {"q_proj": 1.5, "k_proj": 1.5, "o_proj": 0.5, "down_proj": 0.3, "lm_head": 3.0}


def write_model(folder: Path, tokenizer: Any, size: str, reply_tokens: int, nf4: bool = False) -> None:
    """With `nf4` it is written in that form, since Ministral's 16-bit weights would take 16 GB."""
    device, dtype = "cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16 if nf4 else torch.float32
    config = MistralConfig(**SIZES[size], sliding_window=None, eos_token_id=tokenizer.eos_token_id)
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in AutoModelForCausalLM.from_config(config).named_parameters()}
    torch.manual_seed(0)
    weights: dict[str, Tensor] = {}
    for name, shape in shapes.items():
        scale = 1 if "embed" in name else _GAINS.get(name.split(".")[-2], 1) / shape[-1] ** 0.5
        weight = (torch.randn(shape, device=device) * scale if len(shape) > 1 else torch.ones(shape)).to(dtype)
        parts = {"": weight}
        if nf4 and "_proj" in name:
            packed, state = quantize_4bit(weight, compress_statistics=True, quant_type="nf4")
            parts = {"": packed} | {f".{key}": value for key, value in state.as_dict(packed=True).items()}
        weights |= {name + suffix: part.cpu().clone() for suffix, part in parts.items()}
    _write_words(weights["model.embed_tokens.weight"], weights["lm_head.weight"], tokenizer, reply_tokens)
    tokenizer.save_pretrained(folder)
    save_file(weights, folder / "model.safetensors")
    settings = config.to_diff_dict()
    if nf4:
        options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
        settings["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, **options).to_dict()
    write_json(folder / "config.json", settings)


def _write_words(embedding: Tensor, head: Tensor, tokenizer: Any, reply_tokens: int) -> None:
    """Have the model write only lower-case words, and end its reply after one in `reply_tokens` of those.

    The first dimension of the hidden state says whether the last token was such a word.
    """
    words = sorted(token for piece, token in tokenizer.get_vocab().items() if re.fullmatch("Ġ?[a-z]{2,}", piece))
    is_word = torch.zeros(len(head), dtype=torch.bool).index_fill_(0, torch.tensor(words), True)
    head[~is_word], head[:, 0], embedding[:, 0] = 0, 0, 0
    embedding[words[reply_tokens // 2 :: reply_tokens], 0], head[tokenizer.eos_token_id, 0] = 1e3, 1


def write_job(folder: Path, train_rows: int, test_rows: int) -> list[str]:
    """Write questions of HotpotQA's length. Returns the flags that run them on the model in `folder`/model."""
    rows = make_rows(None, train_rows + test_rows)
    questions = [{"question": row["question"], "answer": int(i % 3 == 0)} for i, row in enumerate(rows)]
    write_records(folder / "train.jsonl", questions[:train_rows])
    write_records(folder / "test.jsonl", questions[train_rows:])
    # A random model is never right, so the grader goes by the reference.
    (folder / "grader.py").write_text("def one(question, answer, references): return references == ['1']")
    paths = {"model_name_or_path": "model", "grader": "grader.py:one", "output_dir": "run", "cache_dir": "cache"}
    sets = [f"--{key}_data=hotpotqa:{folder}/{name}.jsonl" for key, name in (("train", "train"), ("eval", "test"))]
    return [*sets, *(f"--{key}={folder / path}" for key, path in paths.items())]
