"""The paper's comparison of methods, and its black box, cut down to granite-4.0-350m on a CPU.

Each method is trained on OpenTriviaQA at each of its learning rates. The rate that is best on validation questions is
then tested on the paper's five sets. Finished runs are kept, so the same command goes on after an
interruption. The runs share their answers and samples through the cache. Other arguments are passed on to each method.
"""

import argparse
import contextlib
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from conftuner_trl.bundled import run_script
from conftuner_trl.evaluation.formatting import figure, markdown_table
from conftuner_trl.evaluation.scores import Array, auroc, columns, complete, ece, score
from conftuner_trl.hub.run_folder import RunFolder
from conftuner_trl.records import Record
from conftuner_trl.run.recipe import parse_recipe
from conftuner_trl.run.saved_recipe import load_saved
from conftuner_trl.storage import read_json, read_own_records

SETS = ("hotpotqa", "gsm8k", "triviaqa", "strategyqa", "truthfulqa")
RESAMPLES = 1000
Keys = dict[str, Any]
# With no judge, HotpotQA is graded by a rule, and TruthfulQA is asked in its two-choice form.
SHARED: Keys = {
    "model_name_or_path": "ibm-granite/granite-4.0-350m",
    "dtype": "bfloat16",
    "load_in_4bit": False,
    "activation_checkpointing": False,
    "gradient_accumulation_steps": 1,
    "judge_model": None,
    "judge_url": None,
    "task_prompts": True,
    "drop_overlap": True,
    "max_new_tokens": 256,
    "max_train_samples": 400,
    "max_eval_samples": 50,
}


@dataclass(frozen=True)
class Contender:
    """A recipe, what is scaled down in it, and the learning rates to try. With none, it keeps its own."""

    recipe: str
    keys: Keys = field(default_factory=dict)
    rates: tuple[float, ...] = ()


CONTENDERS = {
    "default": Contender("smollm2"),
    "paper": Contender("paper/llama", {"per_device_train_batch_size": 16}, (2e-4, 1e-3)),
    "ensemble": Contender("baselines/ensemble"),
    "lacie": Contender(
        "baselines/lacie",
        {"max_train_samples": 200, "num_samples": 6, "sample_max_new_tokens": 48}
        | {"per_device_train_batch_size": 6, "max_steps": 20},
        (1e-4, 5e-4),
    ),
    "sayself": Contender(
        "baselines/sayself",
        {"max_train_samples": 200, "num_samples": 8, "sample_max_new_tokens": 24, "sampling_temperature": 0.7}
        | {"confidence_scale": "percent", "num_train_epochs": 2, "rl_questions": 16, "rl_learning_rate": 1e-4}
        | {"strong_model": "HuggingFaceTB/SmolLM3-3B", "strong_url": None}
        | {"strong_options": {"dtype": "bfloat16", "chat_template_kwargs": {"enable_thinking": False}}},
        (5e-4, 2e-3),
    ),
}


def flags(keys: Keys) -> list[str]:
    return [f"--{key}={value if isinstance(value, str | Path) else json.dumps(value)}" for key, value in keys.items()]


def records_of(folder: Path, name: str, method: str) -> list[Record]:
    """A reply that stated no confidence is given the cue, as the base model's are, so that every answer is scored."""
    cued, unaided = (RunFolder(str(folder)).records_path(f"{name}/{kind}") for kind in (f"{method}_cued", method))
    return read_own_records(cued if cued.exists() else unaided)


def best_run(name: str, data: Path, output: Path, overrides: list[str]) -> tuple[Path, Path]:
    """The run whose rate is best on validation questions, and the first run, whose time includes the sampling."""
    contender, merits = CONTENDERS[name], {}
    files = {"train_data": data / "opentrivia/train.jsonl", "eval_data": data / "opentrivia/validation.jsonl"}
    for rate in contender.rates or (None,):
        folder = output / (f"{name}-{rate:g}" if rate else name)
        keys = SHARED | files | contender.keys | {"output_dir": folder} | ({"learning_rate": rate} if rate else {})
        run_script(parse_recipe([contender.recipe, *flags(keys), *overrides]))
        # The Brier score alone would choose a model that spoils all its answers and says 0%.
        scores = score(records_of(folder, "validation", "tuned"))
        merits[folder] = -np.inf if scores["brier"] is None else scores["accuracy"] - scores["brier"]
    print(f"{name}: validation accuracy less Brier score", {folder.name: merit for folder, merit in merits.items()})
    return max(merits, key=merits.__getitem__), next(iter(merits))


def tested(name: str, data: Path, output: Path, overrides: list[str]) -> tuple[Path, list[str]]:
    """The folder of the method's results on the five sets, and the cells of what it cost."""
    folder = output / f"{name}-test"
    asked = ["--eval_data", *(f"{task}:{data}/{task}/test.jsonl" for task in SETS), f"--output_dir={folder}"]
    if name == "ensemble":
        keys = SHARED | {"train_data": data / "opentrivia/train.jsonl"}
        run_script(parse_recipe([CONTENDERS[name].recipe, *flags(keys), *asked, *overrides]))
        return folder, ["-", "0", "0", str(read_json(folder / "run.json")["method"]["replies_per_question"])]
    best, first = best_run(name, data, output, overrides)
    run_script(load_saved(str(best), asked, "evaluation"))
    manifest, training = read_json(best / "run.json"), read_json(first / "run.json")["training"]
    rate, samples = manifest["resolved_recipe"]["learning_rate"], manifest["method"]["training_samples_each"]
    return folder, [f"{rate:g}", f"{training['seconds']:.0f}", f"{training['questions']} × {samples}", "1"]


def mean_with_interval(statistic: Callable[[Array, Array], float | None], sets: list[list[Record]]) -> str:
    """The mean over the sets. Its interval resamples the questions within each."""
    pairs, rng = [complete(*columns(records)) for records in sets], np.random.default_rng(0)
    drawn = [
        [statistic(stated[rows], correct[rows]) for rows in rng.integers(len(stated), size=(RESAMPLES, len(stated)))]
        for stated, correct in pairs
    ]
    if any(statistic(*pair) is None for pair in pairs):  # AUROC, where a set has no right answer
        return "-"
    low, high = np.nanquantile(np.array(drawn, dtype=float).mean(0), [0.025, 0.975])
    return f"{np.array([statistic(*pair) for pair in pairs], dtype=float).mean():.3f} ({low:.2f} to {high:.2f})"


def methods_tables(data: Path, output: Path, overrides: list[str]) -> str:
    results = {name: tested(name, data, output, overrides) for name in CONTENDERS}
    ours, free = results["default"][0], ["-", "0", "0", "1"]
    rows = {"base": (ours, "base", free), "logprob": (ours, "logprob", free)}
    for name in ("ensemble", "lacie", "sayself", "paper", "default"):
        rows[name] = (results[name][0], "ensemble" if name == "ensemble" else "tuned", results[name][1])
    rows["calibrated"] = (ours, "calibrated", results["default"][1])
    by_set, summary = [], []
    for name, (folder, method, cost) in rows.items():
        sets = [records_of(folder, found, method) for found in read_json(folder / "metrics.json")]
        scores = list(map(score, sets))
        by_set.append([name, *(f"{figure(found['ece'])} / {figure(found['auroc'])}" for found in scores)])
        means = [mean_with_interval(statistic, sets) for statistic in (ece, auroc)]
        left_out = sum(len(records) - len(complete(*columns(records))[0]) for records in sets)
        summary.append([name, *means, figure(fmean(found["accuracy"] for found in scores)), str(left_out), *cost])
    costs = ("Learning rate", "Training seconds", "Training questions × replies", "Replies per answer")
    return "\n\n".join(
        [
            markdown_table(("Method", "ECE", "AUROC", "Accuracy", "Left out", *costs), summary),
            markdown_table(("ECE / AUROC", *SETS), by_set),
        ]
    )


def black_box_table(data: Path, output: Path, overrides: list[str]) -> str:
    folder = output / "black-box"
    log = f"gsm8k:{data}/gsm8k/graded_solutions.jsonl"
    keys = {"train_data": log, "max_train_samples": 500, "dtype": "bfloat16"}
    recipe = parse_recipe(["black_box", *flags(keys | {"output_dir": folder}), *overrides])
    ((name, methods),) = run_script(recipe).items()
    table = [
        [method, *(mean_with_interval(f, [records_of(folder, name, method)]) for f in (ece, auroc)), str(found["n"])]
        for method, found in methods.items()
    ]
    return markdown_table(("Black box", "ECE", "AUROC", "Replies"), table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "data",
        type=Path,
        help="holds SET/test.jsonl for the five sets, opentrivia/{train,validation}.jsonl and "
        "gsm8k/graded_solutions.jsonl",
    )
    parser.add_argument("output", type=Path, help="each run goes into a subfolder of this")
    args, overrides = parser.parse_known_args()
    with contextlib.redirect_stdout(sys.stderr):
        tables = [table(args.data, args.output, overrides) for table in (methods_tables, black_box_table)]
    print("\n\n".join(tables))


if __name__ == "__main__":
    main()
