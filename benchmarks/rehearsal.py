"""Run the headline command, whole, with Ministral-8B's sizes, its vocabulary and random NF4 weights.

It prints the seconds of each stage and the peak memory. Then it does the same for `generate` and `generate_batch` on
the test questions, beside our decoder, and for a step of `SFTTrainer`. Other arguments are passed on to the run.
"""

import argparse
import contextlib
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from baselines import continuous_generate, padded_generate
from datasets import Dataset
from meters import timed
from random_job import SIZES, write_job, write_model
from trl import SFTConfig, SFTTrainer
from workload import BATCH_SIZE, make_rows, make_tokenizer

from conftuner_trl.run.experiment import Experiment
from conftuner_trl.run.recipe import parse_recipe
from conftuner_trl.storage import read_json, read_own_records

ROOT = Path(__file__).parents[1]
RECIPE = str(ROOT / "recipes/ministral.yaml")
PADDED_BATCH, SFT_STEPS = 250, 5


def tokenizer_for(size: str) -> Any:
    if size == "tiny":
        return make_tokenizer(make_rows(None, 200))
    sys.path.insert(0, str(ROOT / "tests"))
    from conftest import real_tokenizer

    return real_tokenizer("mistral")


def measured(work: Callable[[], Any], per: int = 1) -> dict[str, Any]:
    """Its seconds, and on a card its peak memory. One that fails must not lose the others' figures."""
    if on_card := torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        seconds = timed(work)[0] / per
    except RuntimeError as error:
        return {"failed": str(error)[:200]}
    return {"seconds": seconds} | ({"peak_gigabytes": torch.cuda.max_memory_reserved() / 1e9} if on_card else {})


def peers(folder: Path, flags: list[str]) -> dict[str, Any]:
    """Each way of answering gets the test questions, at the first limit. `SFTTrainer` gets the run's own rows."""
    experiment = Experiment(parse_recipe([RECIPE, *flags]), trains=True)
    base, split, tokenizer = experiment.base, experiment.eval_sets[0], experiment.tokenizer
    tokenizer.pad_token, base.cache_dir, model = tokenizer.eos_token, None, base.model
    prompts, limit = [base.encoder.prompt(split.prompt.messages(row)) for row in split.records], split.first_limit
    found = {
        "generate": measured(lambda: padded_generate(model, tokenizer, prompts, PADDED_BATCH, limit)),
        "generate_batch": measured(lambda: continuous_generate(model, tokenizer, prompts, limit)),
        "our_decoder": measured(lambda: base.generate(prompts, limit)),
    }
    base.unload()
    replies = read_own_records(folder / "run/_records/train.jsonl")[: BATCH_SIZE * SFT_STEPS]
    rows = [base.encoder.prompt(split.prompt.messages(row)) + (row["response_ids"] or []) for row in replies]
    settings = SFTConfig(
        str(folder / "sft"),
        max_steps=SFT_STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        activation_checkpointing=True,
        bf16=torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
    )
    dataset = Dataset.from_dict({"input_ids": rows})
    trainer = SFTTrainer(
        base.model, settings, train_dataset=dataset, processing_class=tokenizer, peft_config=experiment.peft_config
    )
    return found | {"sft_trainer_step": measured(trainer.train, SFT_STEPS)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path, help="a new folder for the model, 6 GB, and the run")
    parser.add_argument("--rows", type=int, nargs=2, default=[2000, 1000], help="training and test questions")
    parser.add_argument("--size", choices=SIZES, default="ministral", help="a tiny model is not quantised")
    parser.add_argument("--reply_tokens", type=int, default=40, help="about how long a reply is")
    args, overrides = parser.parse_known_args()
    folder, is_whole = args.folder.resolve(), args.size == "ministral"
    if not (folder / "model/config.json").exists():
        write_model(folder / "model", tokenizer_for(args.size), args.size, args.reply_tokens, nf4=is_whole)
    precision = "--dtype=bfloat16" if is_whole else "--load_in_4bit=false"
    flags = [*write_job(folder, *args.rows), precision, *overrides]
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=1"]
    script = [ROOT / "benchmarks/stages.py", folder / "stages.json", ROOT / "recipes/run.py"]
    subprocess.run([*launch, *script, RECIPE, *flags], stdout=sys.__stderr__, check=True)
    lengths = [len(row["response_ids"] or ()) for row in read_own_records(folder / "run/_records/train.jsonl")]
    replies = {"mean": fmean(lengths), "shortest": min(lengths), "longest": max(lengths)}
    steps = max(read_json(path)["global_step"] for path in folder.glob("run/checkpoint-*/trainer_state.json"))
    job = {"rows": args.rows, "reply_tokens": replies, "steps": steps} | read_json(folder / "stages.json")
    print(json.dumps(job), flush=True)
    with contextlib.redirect_stdout(sys.stderr):
        found = peers(folder, flags)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
