"""Run the headline command on a few rows, with Ministral-8B's sizes, its vocabulary and random NF4 weights.

It prints the peak memory. Other arguments are passed on to the run.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import torch
from bitsandbytes.functional import quantize_4bit
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, MistralConfig
from workload import make_replies_end, make_rows

from conftuner_trl.storage import write_json, write_records

ROOT = Path(__file__).parents[1]
SIZES = {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288, "vocab_size": 131_072}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}


def write_model(folder: Path) -> None:
    """Already in NF4, since the 16-bit weights would take 16 GB. Matrices of one shape are alike, to save time."""
    sys.path.insert(0, str(ROOT / "tests"))
    from conftest import real_tokenizer

    tokenizer = real_tokenizer("mistral")
    tokenizer.save_pretrained(folder)
    config = MistralConfig(**SIZES, **HEADS, sliding_window=None, eos_token_id=tokenizer.eos_token_id)
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in AutoModelForCausalLM.from_config(config).named_parameters()}
    by_shape, weights = {}, {}
    for name, shape in shapes.items():
        if "_proj" not in name:
            weights[name] = (torch.randn(shape) / 50 if len(shape) > 1 else torch.ones(shape)).bfloat16()
            continue
        if shape not in by_shape:
            by_shape[shape] = quantize_4bit(
                torch.randn(shape).bfloat16() / 100, compress_statistics=True, quant_type="nf4"
            )
        packed, state = by_shape[shape]
        weights |= {name: packed.clone()} | {f"{name}.{k}": v.clone() for k, v in state.as_dict(packed=True).items()}
    make_replies_end(weights["model.embed_tokens.weight"], weights["lm_head.weight"], tokenizer)
    save_file(weights, folder / "model.safetensors")
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype="bfloat16"
    )
    write_json(folder / "config.json", config.to_diff_dict() | {"quantization_config": nf4.to_dict()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path, help="a new folder for the model, 6 GB, and the run")
    parser.add_argument("--rows", type=int, default=4)
    args, overrides = parser.parse_known_args()
    folder = args.folder.resolve()
    if not (folder / "model/config.json").exists():
        write_model(folder / "model")
    # A random model is never right, so the grader goes by the reference.
    rows = [{"question": row["question"], "answer": i % 2} for i, row in enumerate(make_rows(None, args.rows + 1))]
    write_records(folder / "train.jsonl", rows[1:])
    write_records(folder / "test.jsonl", rows[:1])
    (folder / "grader.py").write_text("def odd(question, answer, references): return references == ['1']")
    settings = {
        "model_name_or_path": "model",
        "train_data": "train.jsonl",
        "eval_data": "test.jsonl",
        "output_dir": "run",
    }
    settings |= {"grader": "grader.py:odd", "cache_dir": "cache", "dtype": "bfloat16", "max_steps": "1"}
    flags = [f"--{key}={value}" for key, value in settings.items()]
    launch = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        ROOT / "recipes/run.py",
        ROOT / "recipes/ministral.yaml",
    ]
    started = time.monotonic()
    subprocess.run([*launch, *flags, "--max_new_tokens=4", *overrides], cwd=folder, stdout=sys.stderr, check=True)  # type: ignore[list-item]
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    print(json.dumps({"rows": args.rows, "seconds": time.monotonic() - started, "peak_gigabytes": peak}))


if __name__ == "__main__":
    main()
