"""Run the `verifier` recipe on each log in a folder, and print the figures of docs/traffic/results.md.

Each log is a subfolder with train.jsonl, validation.jsonl and test.jsonl. Their rows are pooled and dealt into folds by
group, and each fold is rated by a verifier that was trained on the others. A run that has finished is only read. Other
arguments, such as `--max_train_samples 150`, are passed on to each run.
"""

import argparse
import contextlib
import math
import random
import shelve
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

from scipy.cluster.hierarchy import DisjointSet
from transformers import AutoTokenizer

from conftuner_trl import CorrectnessCollator, OwnPrompt
from conftuner_trl.bundled import run_script
from conftuner_trl.data.reading import read_records
from conftuner_trl.evaluation.comparison import compare
from conftuner_trl.evaluation.formatting import figure, markdown_table
from conftuner_trl.evaluation.rivals import with_confidences
from conftuner_trl.evaluation.scores import score
from conftuner_trl.evaluation.verdict import WORD_RIVALS
from conftuner_trl.groups import group_numbers, with_groups
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.records import Record
from conftuner_trl.run.recipe import parse_recipe
from conftuner_trl.storage import fingerprint, read_own_records, write_records
from conftuner_trl.traffic.verifier import asides, entailment
from conftuner_trl.traffic.verifier.calibration import SentenceCalibration, word_pairs
from conftuner_trl.traffic.verifier.features import sentence_features, source_of
from conftuner_trl.traffic.verifier.rater import VerifierRater
from conftuner_trl.traffic.verifier.rivals import by_sentence, for_verifier

HEADINGS = ("Rated", "Better rival", "tuned", "calibrated", "Gain over the rival", "Gain over tuned", "Its ECE")
UNITS = {"replies": "", "sentences": "_sentences"}
Methods = dict[str, list[Record]]


def groups_of(records: list[Record]) -> list[int]:
    """The package's groups, joined where they share a message that under a tenth of rows have: a short note."""
    groups, having = group_numbers(records), defaultdict(list)
    for group, record in zip(groups, records, strict=True):
        for turn in OwnPrompt().messages(record):
            having[turn["content"]].append(group)
    joined = DisjointSet(groups)
    for text, (first, *others) in having.items():
        for other in others if len(text) > 40 and len(others) < len(records) / 10 else ():
            joined.merge(first, other)
    numbers: dict[int, int] = {}
    return [numbers.setdefault(joined[group], len(numbers)) for group in groups]


def write_folds(log: Path, output: Path, count: int) -> Iterator[Path]:
    """A folder for each fold, with its train.jsonl and test.jsonl."""
    files = sorted(log.glob("*.jsonl"))
    rows = [row for file in files for row in read_own_records(file)]
    groups = groups_of([record for file in files for record in read_records(file, ["response"])])
    places = random.Random(0).sample(range(max(groups) + 1), max(groups) + 1)
    for fold in range(count):
        for name, is_held in (("train", False), ("test", True)):
            chosen = [row for row, g in zip(rows, groups, strict=True) if (places[g] % count == fold) == is_held]
            write_records(output / f"fold{fold}" / f"{name}.jsonl", chosen)
        yield output / f"fold{fold}"


@contextlib.contextmanager
def verdicts_kept(file: Path) -> Iterator[None]:
    """Have the NLI model judge each reply once, and not once for each fold. Its verdicts depend on no training."""
    with shelve.open(str(file)) as known:

        def kept(function: Callable[..., Any], *inputs: Any) -> Any:
            if (key := fingerprint([entailment.MODEL, inputs])) not in known:
                known[key] = function(*inputs)
            return known[key]

        with (
            patch.object(entailment, "judge", partial(kept, entailment.judge)),
            patch.object(asides, "embedded", partial(kept, asides.embedded)),
        ):
            yield


def with_labels(data: Path, split: str, run: Path, overrides: list[str]) -> Methods:
    """Each method's records from a run of the recipe."""
    files = [f"--train_data={data}/train.jsonl", f"--eval_data={data}/{split}.jsonl", f"--output_dir={run}"]
    with contextlib.redirect_stdout(sys.stderr):
        run_script(parse_recipe(["verifier", *files, *overrides]))
    return {path.stem: read_own_records(path) for path in (run / "_records" / split).glob("*.jsonl")}


@dataclass
class Untrained:
    """Stands in for the tuned model where its level has no weight."""

    encoder: ChatEncoder

    def tuned_levels(self, rows: Sequence[Any], *_: Any) -> list[dict[str, list[float]]]:
        return [dict.fromkeys(("mean", "stated"), [0.5] * len(row.labels())) for row in rows]


def without_labels(data: Path, split: str, overrides: list[str]) -> Methods:
    """`calibrated` as a run with no labels gives it, beside rivals that have them all. It needs no adapter."""
    recipe = parse_recipe(["verifier", *overrides])
    tokenizer = AutoTokenizer.from_pretrained(recipe.model.model_name_or_path)
    model: Any = Untrained(CorrectnessCollator(tokenizer, rated_parts="sentences").encoder)
    train, test = (with_groups(read_records(data / f"{name}.jsonl", ["response"])) for name in ("train", split))
    rater = VerifierRater(model, recipe.training.spec())
    rows = list(map(rater.encode, rater.spec.with_own_labels(train, rater.levels)))
    inputs = [sentence_features(row, None, model.encoder) for row in rows]
    fitted = SentenceCalibration.fit(rows, inputs, [word_pairs(source_of(row, model.encoder)) for row in rows])
    assert not fitted.uses_level
    rated, methods = VerifierRater(model, rater.spec, fitted).rate(test), for_verifier(train, test, OwnPrompt())
    for suffix, records in (("", rated), ("_sentences", by_sentence(rated))):
        methods[f"calibrated{suffix}"] = with_confidences(records, [record["calibrated"] for record in records])
    return methods


def figures(folds: list[Methods], suffix: str) -> list[list[float]]:
    """For each fold: three AUROCs, two gains with the ends of their intervals, and the ECE.

    The better rival is the one with the higher mean over the folds.
    """
    names = [name for name in (*WORD_RIVALS, "tuned", "calibrated") if name + suffix in folds[0]]
    scores = [{name: score(methods[name + suffix]) for name in names} for methods in folds]
    rival, found = max(WORD_RIVALS, key=lambda name: fmean(own[name]["auroc"] for own in scores)), []
    for methods, own in zip(folds, scores, strict=True):
        line = [own[name]["auroc"] if name in own else math.nan for name in (rival, "tuned", "calibrated")]
        for other in (rival, "tuned"):
            gain = compare(methods["calibrated" + suffix], methods.get(other + suffix, [])).get("auroc")
            line += [gain.value, gain.low, gain.high] if gain else [math.nan] * 3
        found.append([*line, own["calibrated"]["ece"]])
    return found


def mean_line(title: str, folds: list[list[float]]) -> list[str]:
    """The mean of some folds' `figures`. They share no rated row, so their margins of error are added as squares."""
    means = list(map(fmean, zip(*folds, strict=True)))

    def gain(at: int) -> str:
        below, above = (math.hypot(*(fold[at + end] - fold[at] for fold in folds)) / len(folds) for end in (1, 2))
        return f"{means[at]:+.3f} ({means[at] - below:+.3f} to {means[at] + above:+.3f})"

    cells = [*map(figure, means[:3]), gain(3), gain(6), figure(means[9])]
    return [title, *("" if "nan" in cell else cell for cell in cells)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("output", type=Path, help="each log's runs go into a subfolder of this")
    parser.add_argument("--only", nargs="+", help="the logs to run; by default, all")
    parser.add_argument("--folds", type=int, default=3)
    parser.add_argument("--tune", action="store_true", help="no folds: train on `train`, and score on `validation`")
    parser.add_argument("--without_labels", action="store_true", help="use no label; the rivals get them all")
    args, overrides = parser.parse_known_args()
    by_unit: dict[str, dict[str, list[list[float]]]] = {}
    for name in args.only or sorted(path.parent.name for path in args.folder.glob("*/train.jsonl")):
        log, output, split = args.folder / name, args.output / name, "validation" if args.tune else "test"
        output.mkdir(parents=True, exist_ok=True)
        with verdicts_kept(output / "verdicts"):
            folds = [
                without_labels(data, split, overrides)
                if args.without_labels
                else with_labels(data, split, (output if args.tune else data) / "run", overrides)
                for data in ([log] if args.tune else write_folds(log, output, args.folds))
            ]
        for unit, suffix in UNITS.items():
            if all("overlap" + suffix in methods for methods in folds):  # a log without spans has no sentences
                count = sum(len(methods["overlap" + suffix]) for methods in folds)
                by_unit.setdefault(unit, {})[f"{name}, {count:,} {unit}"] = figures(folds, suffix)
    table = []
    for unit, logs in by_unit.items():
        table += [mean_line(title, folds) for title, folds in logs.items()]
        table.append(mean_line(f"mean, {unit}", [fold for folds in logs.values() for fold in folds]))
    print(markdown_table(HEADINGS, table))


if __name__ == "__main__":
    main()
