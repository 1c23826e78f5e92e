"""Measure what agreement among sampled answers would add to the teacher, as in EliCal, and what it would cost.

Each draw labels a few of the training rows and leaves the rest unlabelled. AUROC is on the validation rows, as a mean
over the draws. Other arguments are those of a `rater` run.
"""

import argparse
import contextlib
import json
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch
from meters import timed
from torch import Tensor

from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.experiment.evaluation import graded_answers
from conftuner_trl.experiment.experiment import Experiment
from conftuner_trl.experiment.rater import Rater
from conftuner_trl.experiment.recipe import load_recipe
from conftuner_trl.experiment.splits import Split
from conftuner_trl.grading.words import words
from conftuner_trl.methods.samples import sampled_answers
from conftuner_trl.metrics.scores import auroc
from conftuner_trl.models.base_pass import RowFeatures, lay_out, read_rows
from conftuner_trl.models.chat import Sampling
from conftuner_trl.records import Record
from conftuner_trl.trainer.targets import OWN_PROMPT_RIDGE, reply_statistics
from conftuner_trl.trainer.teacher import fit_teacher, probe_scores

FIVE_SAMPLES, DRAWS = Sampling(5, temperature=1.0), 20


def agreement(replies: list[Record], groups: list[list[Record]]) -> list[float]:
    """For each reply, the share of its group of sampled answers that have its words."""
    return [
        fmean(words(sample["answer"]) == words(reply["answer"]) for sample in group)
        for reply, group in zip(replies, groups, strict=True)
    ]


def teacher_inputs(experiment: Experiment, split: Split, replies: list[Record]) -> tuple[Tensor, Tensor]:
    """The hidden states and the log-probability statistics that a run's teacher reads."""
    rater = Rater(experiment.base, split.spec)
    rows = [rater.encode(reply) for reply in replies]
    forward = CachedForward(experiment.base.model, (), reuse=experiment.reuse)
    found: dict[int, RowFeatures] = dict(
        read_rows(forward, rows, [lay_out(row, rater.levels) for row in rows], rater.levels)
    )
    statistics = [reply_statistics(row, found[i], 0, log_scale=True) for i, row in enumerate(rows)]
    return torch.stack([found[i].hidden[0] for i in range(len(rows))]), torch.stack(statistics)


def compare(
    hidden: Tensor, statistics: Tensor, shares: Tensor, correct: Tensor, training_rows: int, labels: int
) -> dict[str, float]:
    """The teacher's AUROC with each further input. The rows after `training_rows` are the validation rows."""
    numbers = torch.arange(len(correct))
    predicted = probe_scores(hidden, shares.where(numbers < training_rows, torch.nan), numbers, OWN_PROMPT_RIDGE)
    further = {"teacher": [], "with_predicted_agreement": [predicted], "with_sampled_agreement": [shares]}
    aurocs = defaultdict(list)
    for seed in range(DRAWS):
        chosen = torch.randperm(training_rows, generator=torch.Generator().manual_seed(seed))[:labels]
        known = correct.where(torch.isin(numbers, chosen), torch.nan)
        for name, more in further.items():
            inputs = torch.column_stack([statistics, *more])
            estimates = fit_teacher(hidden, inputs, known, numbers, OWN_PROMPT_RIDGE).teacher
            aurocs[name].append(auroc(estimates[training_rows:].numpy(), correct[training_rows:].numpy()) or 0)
    return {name: fmean(values) for name, values in aurocs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path, help="with train.jsonl and validation.jsonl")
    parser.add_argument("--labels", type=int, default=150)
    args, overrides = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        files = [f"--train_data={args.folder}/train.jsonl", f"--eval_data={args.folder}/validation.jsonl"]
        places = [f"--output_dir={scratch}/run", f"--cache_dir={scratch}/cache"]
        experiment = Experiment(load_recipe("rater", [*files, *places, *overrides]))
        train, validation = experiment.train[0], experiment.evaluation[0]
        split = replace(train, records=[*train.records, *validation.records])
        assert experiment.base.model  # loaded before the clock starts
        answering, replies = timed(lambda: graded_answers(experiment.base, split, "Answering"))
        hidden, statistics = teacher_inputs(experiment, split, replies)
        experiment.base.forget()
        sampling, groups = timed(lambda: sampled_answers(experiment.base, split, FIVE_SAMPLES))
    correct = torch.tensor([reply["correct"] for reply in replies], dtype=torch.float32)
    shares = torch.tensor(agreement(replies, groups))
    figures = compare(hidden, statistics, shares, correct, len(train.records), args.labels)
    print(json.dumps(figures | {"answering_seconds": answering, "sampling_seconds": sampling}))


if __name__ == "__main__":
    main()
