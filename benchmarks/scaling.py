"""Time and peak resident memory of a whole default run. Run it once for each number of rows.

Other arguments are passed on to the run.
"""

import argparse
import contextlib
import json
import resource
import sys
import tempfile
from itertools import cycle
from pathlib import Path
from typing import Any

from meters import timed
from workload import Workload, make_replies_end, make_rows, make_tokenizer

from conftuner_trl.bundled import run_script
from conftuner_trl.data.sources import load_questions
from conftuner_trl.run.recipe import parse_recipe
from conftuner_trl.storage import write_records


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def write_tiny_job(count: int, scratch: str) -> dict[str, Any]:
    """A tiny random model and generated questions. Returns the run's settings."""
    rows = make_rows(None, count)
    workload = Workload("tiny", "cpu", make_tokenizer(rows), scratch)
    model = workload.model()
    make_replies_end(model.get_input_embeddings().weight, model.lm_head.weight, workload.tokenizer)
    for part in (model, workload.tokenizer):
        part.save_pretrained(f"{scratch}/model")
    # A random model is never right, so the grader goes by the reference.
    write_records(f"{scratch}/rows.jsonl", ({"question": row["question"], "answer": row["correct"]} for row in rows))
    grader = "def grade(question, answer, references): return references == ['yes']"
    Path(scratch, "grader.py").write_text(grader, encoding="utf-8")
    settings = {"model_name_or_path": f"{scratch}/model", "grader": f"{scratch}/grader.py:grade"}
    return settings | {"num_train_epochs": 1, "max_new_tokens": 4}


def write_repeated(source: str, count: int, scratch: str) -> None:
    """The file's questions, as often as it takes. Each is numbered, so that none comes from the cache."""
    numbered = zip(range(count), cycle(load_questions(source, training=True).records))
    rows = ({"question": f"{i}. {row['question']}", "references": row["references"]} for i, row in numbered)
    write_records(f"{scratch}/rows.jsonl", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("rows", type=int, help="training and test rows together")
    parser.add_argument("--questions", help="a file, for SmolLM2; by default, a tiny random model gets generated ones")
    args, overrides = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        settings = {
            "train_data": f"{scratch}/rows.jsonl",
            "output_dir": f"{scratch}/run",
            "cache_dir": f"{scratch}/cache",
        }
        if args.questions:
            write_repeated(args.questions, args.rows, scratch)
        else:
            settings |= write_tiny_job(args.rows, scratch)
        recipe = parse_recipe(["smollm2", *(f"--{key}={value}" for key, value in settings.items()), *overrides])
        before = peak_megabytes()
        seconds, _ = timed(lambda: run_script(recipe))
    peak = peak_megabytes()
    print(json.dumps({"rows": args.rows, "seconds": seconds, "peak_megabytes": peak, "added_megabytes": peak - before}))


if __name__ == "__main__":
    main()
