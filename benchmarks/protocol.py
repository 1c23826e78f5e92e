"""Print the figures of docs/results.md for a finished run: each method on each set, with 95% bootstrap intervals."""

import argparse
from pathlib import Path
from statistics import fmean

import numpy as np

from conftuner_trl.evaluation.comparison import compare
from conftuner_trl.evaluation.formatting import figure, markdown_table
from conftuner_trl.evaluation.scores import auroc, brier, columns, complete, ece, score
from conftuner_trl.records import Record
from conftuner_trl.storage import read_json, read_own_records

METHODS, STATISTICS, RESAMPLES = ("base", "logprob", "tuned", "calibrated"), (auroc, ece, brier), 1000


def with_intervals(records: list[Record]) -> list[str]:
    confidence, correct = complete(*columns(records))
    if not len(correct):  # no reply states a confidence
        return ["-"] * len(STATISTICS)
    draws = np.random.default_rng(0).integers(len(correct), size=(RESAMPLES, len(correct)))
    cells = []
    for statistic in STATISTICS:
        resampled = np.array([statistic(confidence[rows], correct[rows]) for rows in draws], dtype=float)
        low, high = np.nanquantile(resampled, [0.025, 0.975])
        cells.append(f"{figure(statistic(confidence, correct))} ({low:.2f} to {high:.2f})")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    run = parser.parse_args().run
    metrics, table = read_json(run / "metrics.json"), []
    for name in metrics:
        methods = {method: read_own_records(run / "_records" / name / f"{method}.jsonl") for method in METHODS}
        for method, records in methods.items():
            gain = compare(records, methods["logprob"]).get("auroc")
            ahead = (
                "" if method == "logprob" or not gain else f"{gain.value:+.3f} ({gain.low:+.3f} to {gain.high:+.3f})"
            )
            title = name if method == METHODS[0] else ""
            table.append([title, method, figure(score(records)["accuracy"]), *with_intervals(records), ahead])
    for title, seen in (("mean", None), ("mean, seen", True), ("mean, unseen", False)):
        sets = [found for found in metrics.values() if found["tuned"].get("seen") is seen]
        for method in (*METHODS, "constant") if sets else ():
            columns_of = ([found[method][key] for found in sets] for key in ("accuracy", "auroc", "ece", "brier"))
            means = (None if None in column else fmean(column) for column in columns_of)
            table.append([title if method == METHODS[0] else "", method, *map(figure, means), ""])
    print(markdown_table(("Set", "Method", "Accuracy", "AUROC", "ECE", "Brier", "AUROC less logprob's"), table))


if __name__ == "__main__":
    main()
