"""Run the `rater` recipe on each application in a folder, and print the tables of docs/results.md.

Each application is a subfolder with train.jsonl and test.jsonl. A run that has finished is only read. Other arguments,
such as `--max_train_samples 150`, are passed on to each run.
"""

import argparse
import contextlib
import sys
from pathlib import Path
from statistics import fmean

import numpy as np

from conftuner_trl.artifacts.figures import risk_and_coverage
from conftuner_trl.experiment import rivals
from conftuner_trl.experiment.experiment import Experiment
from conftuner_trl.experiment.recipe import Recipe, load_recipe
from conftuner_trl.grading.words import words
from conftuner_trl.methods.samples import sampled_answers
from conftuner_trl.metrics.comparison import compare
from conftuner_trl.metrics.formatting import figure, markdown_table
from conftuner_trl.metrics.scores import columns, complete, score
from conftuner_trl.models.answering import p_true
from conftuner_trl.models.chat import Sampling
from conftuner_trl.records import Record
from conftuner_trl.storage import read_own_records
from conftuner_trl.workflows.run import run

METHODS = ("logprob", "tuned", "calibrated")
MAX_ERROR, SAMPLES = 0.1, 5
Methods = dict[str, list[Record]]


def costly_rivals(recipe: Recipe, replies: list[Record]) -> Methods:
    """P(True), and the share of five sampled answers that agree with the reply. Neither is rescaled."""
    experiment = Experiment(recipe)
    groups = sampled_answers(experiment.base, experiment.evaluation[0], Sampling(SAMPLES, temperature=1.0))
    shares = [
        fmean(words(sample["answer"]) == words(reply["answer"]) for sample in group)
        for reply, group in zip(replies, groups, strict=True)
    ]
    confidences = {"p_true": p_true(experiment.base, replies, "P(True)"), "agreement": shares}
    return {name: rivals.with_confidences(replies, values) for name, values in confidences.items()}


def accepted_share(records: list[Record]) -> float:
    """The most replies that one threshold accepts with at most `MAX_ERROR` of them wrong, on these very rows."""
    risk, coverage = risk_and_coverage(*complete(*columns(records)))
    return float(coverage[risk <= MAX_ERROR].max(initial=0))


def line(name: str, method: str, records: list[Record], rival: list[Record]) -> list[str]:
    metrics, gain = score(records), compare(records, rival).get("auroc") if records is not rival else None
    interval = f"{gain.value:+.3f} ({gain.low:+.3f} to {gain.high:+.3f})" if gain else ""
    figures = (figure(metrics[key]) for key in ("auroc", "brier", "ece"))
    return [name, method, *figures, interval, f"{accepted_share(records):.0%}"]


def tables(applications: dict[str, Methods]) -> str:
    lines = []
    for name, methods in applications.items():
        title = f"{name}, {score(methods['tuned'])['accuracy']:.0%} right"
        for method, records in methods.items():
            lines.append(line(title, method, records, methods["logprob_fields" if "fields" in method else "logprob"]))
            title = ""
    summary = []
    for method in METHODS:
        each = [methods[method] for methods in applications.values()]
        means = (np.mean([score(records)[key] for records in each]) for key in ("auroc", "brier"))
        pooled = score([record for records in each for record in records])["ece"]
        summary.append([method, *map(figure, (*means, pooled)), f"{fmean(map(accepted_share, each)):.0%}"])
    accepted = f"Accepted at {MAX_ERROR:.0%} error"
    return "\n\n".join(
        [
            markdown_table(["Method", "Mean AUROC", "Mean Brier", "Pooled ECE", accepted], summary),
            markdown_table(["Application", "Method", "AUROC", "Brier", "ECE", "AUROC less logprob's", accepted], lines),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("output", type=Path, help="each run goes into a subfolder of this")
    parser.add_argument("--only", nargs="+", help="the applications to run; by default, all")
    parser.add_argument("--costly_rivals", action="store_true", help="add P(True) and agreement among five samples")
    args, overrides = parser.parse_known_args()
    applications = {}
    for name in args.only or sorted(path.parent.name for path in args.folder.glob("*/train.jsonl")):
        data, folder = args.folder / name, args.output / name
        files = [f"--train_data={data}/train.jsonl", f"--eval_data={data}/test.jsonl", f"--output_dir={folder}"]
        with contextlib.redirect_stdout(sys.stderr):
            recipe = load_recipe("rater", [*files, *overrides])
            found = run(recipe)["test"]
            names = [method + part for part in ("", "_fields") for method in METHODS if method + part in found]
            methods = {method: read_own_records(folder / f"_records/test/{method}.jsonl") for method in names}
            applications[name] = methods | (costly_rivals(recipe, methods["tuned"]) if args.costly_rivals else {})
    print(tables(applications))


if __name__ == "__main__":
    main()
