"""Time the product against the paper's method and stock SFTTrainer. docs/results.md explains each figure.

Other arguments are passed on to the runs of the two jobs.
"""

import argparse
import contextlib
import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from baselines import (
    PAPER_BATCH,
    continuous_generate,
    llama_server_generate,
    padded_generate,
    paper_backward,
    stock_trainer,
)
from jobs import time_default_job, time_predict, time_rater_job
from meters import matmul_rate, peak_bytes, timed
from peft import get_peft_model
from transformers import AutoTokenizer, set_seed
from workload import BATCH_SIZE, PROMPT, RANDOM_MODELS, Workload, lora, make_rows, make_tokenizer

from conftuner_trl import ConfTunerTrainer
from conftuner_trl.engine.budgets import budget_of
from conftuner_trl.engine.decoding import decode
from conftuner_trl.engine.layout_trial import enable_layouts
from conftuner_trl.records import Record

Figures = dict[str, Any]
REPLY_TOKENS = 64
PARTS = ("step", "memory", "answering", "default_job", "rater_job")


def backward(trainer: ConfTunerTrainer, rows: list[Record]) -> float:
    batch = trainer.to_device(trainer.data_collator(rows))
    loss = trainer.compute_loss(trainer.model.train(), batch)
    loss.backward()
    return float(loss.detach())


def gradients(model: Any) -> torch.Tensor:
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]).float()


def paper_model(workload: Workload, attention: str, vocabulary: int | None = None) -> Any:
    model = workload.model(attention, vocabulary)
    set_seed(42)  # as the trainer does, so that both start from the same adapter
    return get_peft_model(model, lora()).train()


def time_training(workload: Workload, rows: list[Record]) -> Figures:
    collator, rate = workload.collator(), matmul_rate(workload.device, workload.dtype)
    paper = {}
    for attention in ("sdpa", "eager"):
        model = paper_model(workload, attention)
        paper_backward(model, collator, rows[:1])
        model.zero_grad()
        paper[attention], paper_loss = timed(lambda model=model: paper_backward(model, collator, rows))  # type: ignore[misc]
        expected = gradients(model)
        del model

    trainer = workload.trainer(workload.model(), rows)
    backward(trainer, rows[:1])
    trainer.model.zero_grad()
    ours, loss = timed(lambda: backward(trainer, rows))
    gap = float((gradients(trainer.model) - expected).norm() / expected.norm())
    lengths = collator(rows)["attention_mask"].sum(1)
    shared = len(trainer.cached_forward.prefix)
    weights = sum(p.numel() for layer in trainer.cached_forward.layers for p in layer.parameters())
    # Forward, and backward to the inputs, each take two operations per weight and token.
    needed = 4 * weights * (int(lengths.sum()) - (len(rows) - 1) * shared)

    trainer = workload.trainer(workload.model(), rows, preserve_answers=True)
    preserving, _ = timed(lambda: [backward(trainer, rows) for _epoch in range(2)])
    trainer = stock_trainer(workload, rows)
    batch = next(iter(trainer.get_train_dataloader()))
    stock, _ = timed(lambda: trainer.compute_loss(trainer.model.train(), batch).backward())
    best = min(paper.values())
    return {
        "shared_tokens": shared,
        "own_tokens_mean": float(lengths.float().mean()) - shared,
        "matmul_gflops": rate / 1e9,
        "step_seconds": {"conftuner": ours, "sft_trainer": stock} | {f"paper_{k}": v for k, v in paper.items()},
        "matmul_share": {"conftuner": needed / ours / rate, "paper": needed / best / rate},
        "loss_gap": abs(loss - paper_loss),
        "gradient_gap": gap,
        "train_step_speedup": best / ours,
        "speedup_over_sft_trainer": stock / ours,
        "preserving_seconds": preserving,
        "preserving_speedup": 2 * best / preserving,
    }


def measure_memory(workload: Workload, rows: list[Record]) -> Figures:
    vocabulary, collator = 128_256, workload.collator()
    groups = [rows[start : start + PAPER_BATCH] for start in range(0, len(rows), PAPER_BATCH)]
    widest = max(groups, key=lambda group: collator(group)["input_ids"].numel())
    model = paper_model(workload, "sdpa", vocabulary)
    peaks = {"paper": peak_bytes(lambda: paper_backward(model, collator, widest), workload.device)}
    trainer = workload.trainer(workload.model(vocabulary=vocabulary), rows)
    peaks["conftuner"] = peak_bytes(lambda: backward(trainer, rows), workload.device)
    trainer.model.activation_checkpointing_enable()
    peaks["conftuner_checkpointed"] = peak_bytes(lambda: backward(trainer, rows), workload.device)
    return {
        "peak_megabytes": {name: peak / 1e6 for name, peak in peaks.items()},
        "memory_ratio": peaks["conftuner"] / peaks["paper"],
    }


def time_answering(workload: Workload, rows: list[Record], batch_sizes: list[int], llama_server: str | None) -> Figures:
    encoder, model, tokenizer = workload.collator().encoder, workload.model(), workload.tokenizer
    prompts = [encoder.prompt(PROMPT.messages(row)) for row in rows]
    ways = {f"padded_{n}": partial(padded_generate, model, tokenizer, prompts, n, REPLY_TOKENS) for n in batch_sizes}
    ways["generate_batch"] = partial(continuous_generate, workload.model(), tokenizer, prompts, REPLY_TOKENS)
    if llama_server:
        ways["llama_server"] = partial(llama_server_generate, llama_server, prompts, REPLY_TOKENS)
    others = {name: timed(way) for name, way in ways.items()}
    enable_layouts(model)
    ours, replies = timed(
        lambda: list(decode(model, prompts, [tokenizer.eos_token_id], REPLY_TOKENS, budget_of(model).decoded_rows))
    )
    return {
        "generate_seconds": {"conftuner": ours} | {name: seconds for name, (seconds, _) in others.items()},
        "same_replies": min(
            fmean(encoder.decode(row.tokens) == texts[row.index] for row in replies) for _, texts in others.values()
        ),
        "generate_speedup": min(seconds for name, (seconds, _) in others.items() if name != "llama_server") / ours,
    }


def medians(runs: list[Figures]) -> Figures:
    return {
        key: medians([run[key] for run in runs]) if isinstance(value, dict) else median(run[key] for run in runs)
        for key, value in runs[0].items()
    }


def time_whole_job(workload: Workload, rows: list[Record]) -> Figures:
    """The paper's job of two epochs, and the memory that a step of it takes as QLoRA."""
    seconds, _ = timed(workload.trainer(workload.model(), rows, num_train_epochs=2).train)
    trainer = workload.trainer(workload.quantized_model(), rows, max_steps=2, activation_checkpointing=True)
    total = peak_bytes(trainer.train, workload.device) + trainer.model.get_memory_footprint()
    return {"job_seconds": seconds, "qlora_gigabytes": total / 1e9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--model",
        help=f"a model's name, or for random weights one of {', '.join(RANDOM_MODELS)}. "
        "default_job and rater_job use their recipes' models instead",
    )
    parser.add_argument("--data", help="hotpotqa, or hotpotqa:FILE; by default, generated questions of that length")
    parser.add_argument("--questions", type=int, default=64, help="how many are answered")
    parser.add_argument(
        "--batch_sizes", type=int, nargs="+", default=[16, 32, 64, 128], help="tried for padded generate"
    )
    parser.add_argument("--job_rows", type=int, help="also run two whole epochs; by default 2,000 rows on a GPU")
    parser.add_argument("--llama_server", metavar="URL", help="also time answering there, on the same model in float32")
    parser.add_argument("--questions_folder", type=Path, help="train.jsonl and test.jsonl for the default job")
    parser.add_argument("--application_folder", type=Path, help="the same for the rater's job")
    parser.add_argument("--adapter", help="a `rater` run's folder: time `predict` with it, in place of the rater's job")
    parser.add_argument("--job_size", type=int, nargs=2, default=[500, 250], help="the default job's rows of each")
    parser.add_argument("--job_dtype", default="float32", help="the precision of both sides of those two jobs")
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, help="by default all, but with random weights not the two jobs"
    )
    parser.add_argument("--repeats", type=int, default=1, help="give the median of this many runs")
    parser.add_argument("--json", action="store_true")
    args, overrides = parser.parse_known_args()
    on_gpu = args.device == "cuda"
    name = args.model or ("llama-8b" if on_gpu else "HuggingFaceTB/SmolLM2-135M-Instruct")
    job_rows = (2000 if on_gpu else 0) if args.job_rows is None else args.job_rows
    rows = make_rows(args.data, max(args.questions, BATCH_SIZE, job_rows))
    tokenizer = make_tokenizer(rows) if name in RANDOM_MODELS else AutoTokenizer.from_pretrained(name)

    figures = {"model": name, "device": args.device, "threads": torch.get_num_threads(), "data": args.data}
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        workload = Workload(name, args.device, tokenizer, scratch)
        dtype = [f"--dtype={args.job_dtype}", *overrides]
        job = [*dtype, f"--max_train_samples={args.job_size[0]}", f"--max_eval_samples={args.job_size[1]}"]
        parts = {
            "step": partial(time_training, workload, rows[:BATCH_SIZE]),
            "memory": partial(measure_memory, workload, rows[:BATCH_SIZE]),
            "answering": partial(time_answering, workload, rows[: args.questions], args.batch_sizes, args.llama_server),
            "default_job": partial(time_default_job, args.questions_folder, job, args.batch_sizes),
            "rater_job": partial(time_rater_job, args.application_folder, dtype),
        }
        if args.adapter:
            parts["rater_job"] = partial(time_predict, args.adapter, args.application_folder, dtype)
        # The two jobs need trained weights, which the random models lack.
        for part in args.only or PARTS[: 3 if name in RANDOM_MODELS else None]:
            runs = []
            for _ in range(args.repeats):
                runs.append(parts[part]())
                print(f"{part}: {json.dumps(runs[-1])}")
            figures |= medians(runs)
        if job_rows:
            figures |= time_whole_job(workload, rows[:job_rows])
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.3g}"))
    print(json.dumps(figures) if args.json else "\n".join(f"{key}: {value}" for key, value in rounded.items()))


if __name__ == "__main__":
    main()
