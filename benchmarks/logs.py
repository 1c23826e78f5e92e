"""Run the `verifier` recipe on each log in a folder, and print the tables of docs/results.md.

Each log is a subfolder with train.jsonl, validation.jsonl and test.jsonl. A run that has finished is only read. Other
arguments, such as `--max_train_samples 150`, are passed on to each run.
"""

import argparse
import contextlib
import sys
from pathlib import Path
from statistics import fmean

from conftuner_trl import OwnPrompt
from conftuner_trl.artifacts.verdict import WORD_RIVALS
from conftuner_trl.data.reading import read_records
from conftuner_trl.experiment.recipe import load_recipe
from conftuner_trl.experiment.rivals import for_verifier
from conftuner_trl.groups import with_groups
from conftuner_trl.metrics.comparison import compare
from conftuner_trl.metrics.formatting import figure, markdown_table
from conftuner_trl.metrics.scores import score
from conftuner_trl.records import Record
from conftuner_trl.storage import read_own_records, write_records
from conftuner_trl.workflows.run import run

HEADINGS = ("Rated", "Method", "AUROC", "Within a writer", "Brier", "ECE", "AUROC less the better rival's")
SUMMARY_HEADINGS = ("Rated", "Method", "Mean AUROC", "Mean gain", "Mean gain within a writer", "Pooled ECE")
OURS = ("tuned", "calibrated")


Methods = dict[str, list[Record]]


def read_methods(folder: Path, suffix: str) -> Methods:
    """Each method's records, of whole replies or with the `suffix` of sentences. A log without spans has none."""
    paths = {method: folder / f"{method}{suffix}.jsonl" for method in (*WORD_RIVALS, *OURS)}
    return {method: read_own_records(path) for method, path in paths.items()} if paths["overlap"].exists() else {}


def lines(title: str, methods: Methods) -> list[list[str]]:
    """A line for each method."""
    scores = {method: score(records) for method, records in methods.items()}
    rival = methods[max(WORD_RIVALS, key=lambda method: scores[method]["auroc"])]
    found: list[list[str]] = []
    for method, records in methods.items():
        gain = None if method in WORD_RIVALS else compare(records, rival)["auroc"]
        figures = (figure(scores[method].get(key)) for key in ("auroc", "auroc_within_writer", "brier", "ece"))
        interval = f"{gain.value:+.3f} ({gain.low:+.3f} to {gain.high:+.3f})" if gain else ""
        found.append(["" if found else title, method, *figures, interval])
    return found


def summary(unit: str, logs: list[Methods]) -> list[list[str]]:
    """A line for each of our methods, over all the logs."""
    scores = [{method: score(records) for method, records in methods.items()} for methods in logs]

    def gain(method: str, key: str) -> str:
        known = [log for log in scores if log[method].get(key) is not None]
        gains = [log[method][key] - max(log[rival][key] for rival in WORD_RIVALS) for log in known]
        return f"{fmean(gains):+.3f}" if gains else "-"

    return [
        [
            f"{unit}, {len(logs)} logs",
            method,
            figure(fmean(log[method]["auroc"] for log in scores)),
            gain(method, "auroc"),
            gain(method, "auroc_within_writer"),
            figure(score([record for methods in logs for record in methods[method]])["ece"]),
        ]
        for method in OURS
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("output", type=Path, help="each run goes into a subfolder of this")
    parser.add_argument("--only", nargs="+", help="the logs to run; by default, all")
    parser.add_argument("--split", default="test", help="the file to score on; choose settings on `validation`")
    parser.add_argument("--without_spans", action="store_true", help="train on the replies' labels alone")
    parser.add_argument("--without_labels", action="store_true", help="train on no label; the rivals get them all")
    args, overrides = parser.parse_known_args()
    table: list[list[str]] = []
    by_unit: dict[str, list[Methods]] = {}
    for name in args.only or sorted(path.parent.name for path in args.folder.glob("*/train.jsonl")):
        train, folder = args.folder / name / "train.jsonl", args.output / name
        if args.without_spans:
            rows = [row | {"wrong_spans": None} for row in read_own_records(train)]
            write_records(train := args.output / f"{name}_without_spans.jsonl", rows)
        labelled = with_groups(read_records(train, ["response"]))
        if args.without_labels:
            rows = [{"messages": row["messages"]} for row in read_own_records(train)]
            write_records(train := args.output / f"{name}_without_labels.jsonl", rows)
        files = [f"--train_data={train}", f"--eval_data={args.folder / name / args.split}.jsonl"]
        with contextlib.redirect_stdout(sys.stderr):
            run(load_recipe("verifier", [*files, f"--output_dir={folder}", *overrides]))
        scored = folder / "_records" / args.split
        rivals = for_verifier(labelled, read_own_records(scored / "tuned.jsonl"), OwnPrompt())
        for unit, suffix in (("replies", ""), ("sentences", "_sentences")):
            if methods := read_methods(scored, suffix):
                if args.without_labels:
                    methods |= {rival: rivals[rival + suffix] for rival in WORD_RIVALS}
                table += lines(f"{name}, {len(methods['tuned'])} {unit}", methods)
                by_unit.setdefault(unit, []).append(methods)
    print(markdown_table(HEADINGS, table), end="\n\n")
    print(markdown_table(SUMMARY_HEADINGS, [line for unit, logs in by_unit.items() for line in summary(unit, logs)]))


if __name__ == "__main__":
    main()
