"""Run the `verifier` recipe on each log in a folder, and print the table of docs/results.md.

Each log is a subfolder with train.jsonl, validation.jsonl and test.jsonl. A run that has finished is only read. Other
arguments, such as `--max_train_samples 150`, are passed on to each run.
"""

import argparse
import contextlib
import sys
from pathlib import Path

from conftuner_trl.artifacts.verdict import WORD_RIVALS
from conftuner_trl.experiment.recipe import load_recipe
from conftuner_trl.metrics.comparison import compare
from conftuner_trl.metrics.formatting import figure, markdown_table
from conftuner_trl.metrics.scores import score
from conftuner_trl.storage import read_own_records, write_records
from conftuner_trl.workflows.run import run

HEADINGS = ("Rated", "Method", "AUROC", "Within a writer", "Brier", "ECE", "AUROC less the better rival's")


def lines(name: str, folder: Path, suffix: str) -> list[list[str]]:
    """A line for each method, on whole replies or with the `suffix` on sentences. A log without spans has none."""
    paths = {method: folder / f"{method}{suffix}.jsonl" for method in (*WORD_RIVALS, "tuned", "calibrated")}
    methods = {method: read_own_records(path) for method, path in paths.items() if path.exists()}
    scores = {method: score(records) for method, records in methods.items()}
    if not scores or scores["tuned"]["auroc"] is None:
        return []
    rival = methods[max(WORD_RIVALS, key=lambda method: scores[method]["auroc"])]
    title = f"{name}, {len(rival)} {suffix[1:] or 'replies'}"
    found: list[list[str]] = []
    for method, records in methods.items():
        gain = None if method in WORD_RIVALS else compare(records, rival)["auroc"]
        figures = (figure(scores[method].get(key)) for key in ("auroc", "auroc_within_writer", "brier", "ece"))
        interval = f"{gain.value:+.3f} ({gain.low:+.3f} to {gain.high:+.3f})" if gain else ""
        found.append(["" if found else title, method, *figures, interval])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("output", type=Path, help="each run goes into a subfolder of this")
    parser.add_argument("--only", nargs="+", help="the logs to run; by default, all")
    parser.add_argument("--split", default="test", help="the file to score on; choose settings on `validation`")
    parser.add_argument("--without_spans", action="store_true", help="train on the replies' labels alone")
    args, overrides = parser.parse_known_args()
    table = []
    for name in args.only or sorted(path.parent.name for path in args.folder.glob("*/train.jsonl")):
        train, folder = args.folder / name / "train.jsonl", args.output / name
        if args.without_spans:
            rows = [row | {"wrong_spans": None} for row in read_own_records(train)]
            write_records(train := args.output / f"{name}_without_spans.jsonl", rows)
        files = [f"--train_data={train}", f"--eval_data={args.folder / name / args.split}.jsonl"]
        with contextlib.redirect_stdout(sys.stderr):
            run(load_recipe("verifier", [*files, f"--output_dir={folder}", *overrides]))
        for suffix in ("", "_sentences"):
            table += lines(name, folder / "_records" / args.split, suffix)
    print(markdown_table(HEADINGS, table))


if __name__ == "__main__":
    main()
