"""Run the `rater` recipe on each application in a folder, and print the figures of docs/results.md.

Each application is a subfolder with train.jsonl and test.jsonl. A run that has finished is only read. Other arguments,
such as `--max_train_samples 150`, are passed on to each run.
"""

import argparse
import contextlib
import random
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from conftuner_trl.adapters.rater import Rater
from conftuner_trl.bundled import run_script
from conftuner_trl.evaluation import rivals
from conftuner_trl.evaluation.comparison import compare
from conftuner_trl.evaluation.figures import risk_and_coverage
from conftuner_trl.evaluation.formatting import figure, markdown_table
from conftuner_trl.evaluation.scores import columns, complete, score
from conftuner_trl.grading.words import words
from conftuner_trl.models.chat import Sampling
from conftuner_trl.models.p_true import p_true, p_true_conversation
from conftuner_trl.records import Record, updated
from conftuner_trl.run.experiment import Experiment
from conftuner_trl.run.recipe import parse_recipe
from conftuner_trl.run.samples import sampled_answers
from conftuner_trl.storage import read_own_records

METHODS = ("logprob", "tuned", "calibrated")
MAX_ERROR = 0.1
HEADINGS = ("Application", "Method", "Rows", "AUROC", "Brier", "ECE", "AUROC less logprob's")
Methods = dict[str, list[Record]]


def with_tokens(records: list[Record], counts: Iterable[int]) -> list[Record]:
    """The records, each with the tokens that its confidence took beyond the reply's own."""
    return [updated(record, {"extra_tokens": count}) for record, count in zip(records, counts, strict=True)]


def read_methods(experiment: Experiment, folder: Path) -> Methods:
    """The run's records. Our rating reads the end token and the cue, and for a field its own cue."""
    split = experiment.eval_sets[0]
    rater = Rater(experiment.base, split.spec)
    paths = {name + part: folder / f"_records/test/{name}{part}.jsonl" for part in ("", "_fields") for name in METHODS}
    methods = {name: read_own_records(path) for name, path in paths.items() if path.exists()}
    forks = len(rater.levels.nodes()) - 1
    field_cues = [len(field.cue_ids) for record in methods["tuned"] for field in rater.encode(record).parts]
    for name, records in methods.items():
        cue = round(fmean(field_cues)) if "fields" in name else len(rater.levels.cue) + 1
        methods[name] = with_tokens(records, [0 if "logprob" in name else cue + forks] * len(records))
    return methods


def agreement(reply: Record, samples: list[Record]) -> float:
    """The share of the sampled answers that have the reply's words."""
    return fmean(words(sample["answer"]) == words(reply["answer"]) for sample in samples)


def costly_rivals(experiment: Experiment, replies: list[Record], rows: int) -> Methods:
    """P(True), and the share of five sampled answers that agree with the reply, on a sample. Neither is rescaled."""
    split, model = experiment.eval_sets[0], experiment.base
    chosen = sorted(random.Random(0).sample(range(len(replies)), min(rows, len(replies))))
    replies, split = [replies[i] for i in chosen], replace(split, records=[split.records[i] for i in chosen])
    groups = sampled_answers(model, model, split, Sampling(5, temperature=1.0))
    return {
        "p_true": with_tokens(
            rivals.with_confidences(replies, p_true(model, replies, "P(True)")),
            (len(model.encoder.prompt(p_true_conversation(reply))) for reply in replies),
        ),
        "agreement": with_tokens(
            rivals.with_confidences(replies, list(map(agreement, replies, groups))),
            (sum(len(sample["response_ids"] or ()) for sample in group) for group in groups),
        ),
    }


def accepted_share(records: list[Record]) -> float:
    """The most replies that one threshold accepts with at most `MAX_ERROR` of them wrong, on these very rows."""
    risk, coverage = risk_and_coverage(*complete(*columns(records)))
    return float(coverage[risk <= MAX_ERROR].max(initial=0))


def line(name: str, method: str, records: list[Record], rival: list[Record]) -> list[str]:
    metrics, gain = score(records), compare(records, rival).get("auroc") if records is not rival else None
    interval = f"{gain.value:+.3f} ({gain.low:+.3f} to {gain.high:+.3f})" if gain else ""
    figures = (figure(metrics[key]) for key in ("auroc", "brier", "ece"))
    tokens = fmean(dict(record)["extra_tokens"] for record in records)  # type: ignore[misc]
    return [name, method, str(len(records)), *figures, interval, f"{accepted_share(records):.0%}", f"{tokens:.0f}"]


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
            markdown_table([*HEADINGS, accepted, "Extra tokens"], lines),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("output", type=Path, help="each run goes into a subfolder of this")
    parser.add_argument("--only", nargs="+", help="the applications to run; by default, all")
    parser.add_argument(
        "--rival_rows", type=int, help="add P(True) and agreement among five samples, on this many rows"
    )
    args, overrides = parser.parse_known_args()
    applications = {}
    for name in args.only or sorted(path.parent.name for path in args.folder.glob("*/train.jsonl")):
        data, folder = args.folder / name, args.output / name
        files = [f"--train_data={data}/train.jsonl", f"--eval_data={data}/test.jsonl", f"--output_dir={folder}"]
        with contextlib.redirect_stdout(sys.stderr):
            recipe = parse_recipe(["rater", *files, *overrides])
            run_script(recipe)
            methods = applications[name] = read_methods(experiment := Experiment(recipe), folder)
            methods |= costly_rivals(experiment, methods["tuned"], args.rival_rows) if args.rival_rows else {}
    print(tables(applications))


if __name__ == "__main__":
    main()
