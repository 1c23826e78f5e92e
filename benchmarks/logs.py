"""Run the `verifier` recipe on each log in a folder, and print the figures of docs/traffic/results.md.

Each log is a subfolder with train.jsonl, validation.jsonl and test.jsonl. A run that has finished is only read. Other
arguments, such as `--max_train_samples 150`, are passed on to each run.
"""

import argparse
import contextlib
import math
import sys
from pathlib import Path
from statistics import fmean

from conftuner_trl import OwnPrompt
from conftuner_trl.bundled import run_script
from conftuner_trl.data.reading import read_records
from conftuner_trl.evaluation.comparison import compare
from conftuner_trl.evaluation.formatting import figure, markdown_table
from conftuner_trl.evaluation.scores import score
from conftuner_trl.evaluation.verdict import WORD_RIVALS
from conftuner_trl.groups import with_groups
from conftuner_trl.records import Record
from conftuner_trl.run.recipe import parse_recipe
from conftuner_trl.storage import read_own_records, write_records
from conftuner_trl.traffic.verifier.rivals import for_verifier

HEADINGS = ("Rated", "Better rival", "tuned", "calibrated", "Its gain", "Gain within a writer", "Its ECE")
OURS = ("tuned", "calibrated")


Methods = dict[str, list[Record]]


def read_methods(folder: Path, suffix: str) -> Methods:
    """Each method's records, of whole replies or with the `suffix` of sentences. A log without spans has none."""
    paths = {method: folder / f"{method}{suffix}.jsonl" for method in (*WORD_RIVALS, *OURS)}
    return {method: read_own_records(path) for method, path in paths.items()} if paths["overlap"].exists() else {}


def figures(methods: Methods) -> list[float]:
    """The three AUROCs, the gain with the ends of its interval, the gain within a writer, and the ECE."""
    scores = {method: score(records) for method, records in methods.items()}
    rival = max(WORD_RIVALS, key=lambda method: scores[method]["auroc"])
    gain, ours = compare(methods["calibrated"], methods[rival])["auroc"], scores["calibrated"]
    within = [scores[method].get("auroc_within_writer") or math.nan for method in ("calibrated", *WORD_RIVALS)]
    aurocs = [scores[method]["auroc"] for method in (rival, *OURS)]
    return [*aurocs, gain.value, gain.low, gain.high, within[0] - max(within[1:]), ours["ece"]]


def line(title: str, logs: list[list[float]]) -> list[str]:
    """The mean of some logs' `figures`. The logs are independent, so their margins of error add as squares."""
    *aurocs, gain, _, _, within, ece = map(fmean, zip(*logs, strict=True))
    below, above = (math.hypot(*(log[end] - log[3] for log in logs)) / len(logs) for end in (4, 5))
    interval = f"{gain:+.3f} ({gain - below:+.3f} to {gain + above:+.3f})"
    return [title, *map(figure, aurocs), interval, f"{within:+.3f}", figure(ece)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("output", type=Path, help="each run goes into a subfolder of this")
    parser.add_argument("--only", nargs="+", help="the logs to run; by default, all")
    parser.add_argument("--split", default="test", help="the file to score on; choose settings on `validation`")
    parser.add_argument("--without_spans", action="store_true", help="train on the replies' labels alone")
    parser.add_argument("--without_labels", action="store_true", help="train on no label; the rivals get them all")
    args, overrides = parser.parse_known_args()
    by_unit: dict[str, dict[str, list[float]]] = {}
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
            run_script(parse_recipe(["verifier", *files, f"--output_dir={folder}", *overrides]))
        scored = folder / "_records" / args.split
        rivals = for_verifier(labelled, read_own_records(scored / "tuned.jsonl"), OwnPrompt())
        for unit, suffix in (("replies", ""), ("sentences", "_sentences")):
            if methods := read_methods(scored, suffix):
                if args.without_labels:
                    methods |= {rival: rivals[rival + suffix] for rival in WORD_RIVALS}
                by_unit.setdefault(unit, {})[f"{name}, {len(methods['tuned']):,} {unit}"] = figures(methods)
    table = []
    for unit, logs in by_unit.items():
        table += [line(title, [log]) for title, log in logs.items()]
        table.append(line(f"mean, {unit}", list(logs.values())))
    print(markdown_table(HEADINGS, table))


if __name__ == "__main__":
    main()
