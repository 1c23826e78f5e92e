"""Time and peak resident memory of a whole run on a tiny model. Run it once for each number of rows."""

import argparse
import contextlib
import json
import resource
import sys
import tempfile

from meters import timed
from workload import Workload, make_rows, make_tokenizer

from conftuner_trl.experiment.recipe import load_recipe
from conftuner_trl.storage import write_records
from conftuner_trl.workflows.run import run


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int)
    rows = make_rows(None, parser.parse_args().rows)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        workload = Workload("tiny", "cpu", make_tokenizer(rows), scratch)
        for part in (workload.model(), workload.tokenizer):
            part.save_pretrained(f"{scratch}/model")
        # A random model is never right, so the grader goes by the reference.
        questions = ({"question": row["question"], "answer": row["correct"]} for row in rows)
        write_records(f"{scratch}/rows.jsonl", questions)
        with open(f"{scratch}/grader.py", "w", encoding="utf-8") as grader:
            grader.write("def grade(question, answer, references): return references == ['yes']")
        settings = {
            "model_name_or_path": f"{scratch}/model",
            "train_data": f"{scratch}/rows.jsonl",
            "grader": f"{scratch}/grader.py:grade",
            "output_dir": f"{scratch}/run",
            "cache_dir": f"{scratch}/cache",
            "num_train_epochs": 1,
            "max_new_tokens": 4,
        }
        recipe = load_recipe("smollm2", [f"--{key}={value}" for key, value in settings.items()])
        before = peak_megabytes()
        seconds, _ = timed(lambda: run(recipe))
    print(json.dumps({"rows": len(rows), "seconds": seconds, "added_megabytes": peak_megabytes() - before}))


if __name__ == "__main__":
    main()
