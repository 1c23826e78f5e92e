"""Compare ways to vote on the same samples, from the output of `conftuner self-correct RUN --threshold 1`."""

import argparse
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from conftuner_trl.evaluation.formatting import figure, markdown_table
from conftuner_trl.evaluation.scores import auroc_within
from conftuner_trl.paper.agreement import by_answer
from conftuner_trl.paper.voting import tally, weight_of
from conftuner_trl.records import Record
from conftuner_trl.storage import read_own_records

# Gives the winner among a question's replies, and how many of them it needed.
Vote = Callable[[list[Record]], tuple[Record, int]]


def until_sure(threshold: float, replies: list[Record]) -> tuple[Record, int]:
    used = next((n for n in range(1, len(replies)) if tally(replies[:n])[1] >= threshold), len(replies))
    return tally(replies[:used])[0], used


def summed(weight: Callable[[Record], float], count: int, replies: list[Record]) -> tuple[Record, int]:
    """A tie goes to the earliest reply, and so to the greedy one."""
    answered = [reply for reply in replies[:count] if reply["answer"]] or replies[:1]
    return max(by_answer(answered), key=lambda alike: sum(map(weight, alike)))[0], count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="SET.revised.jsonl")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--thresholds", type=float, nargs="+", default=(0.3, 0.4, 0.5, 0.7))
    args = parser.parse_args()
    asked = [[record | vote for vote in record["votes"]] for record in read_own_records(args.file)]
    weighted = [reply | {"confidence": weight_of(reply)} for replies in asked for reply in replies]
    print(f"AUROC within a question: {figure(auroc_within(weighted, 'question'))}")
    counts = range(1, len(asked[0]) + 1, 2)
    ways: dict[str, dict[float, Vote]] = {
        "majority": {n: partial(summed, lambda _: 1, n) for n in counts},
        "by logprob": {n: partial(summed, lambda reply: math.exp(reply["mean_logprob"] or 0), n) for n in counts[1:]},
        "by confidence": {threshold: partial(until_sure, threshold) for threshold in args.thresholds},
    }
    # A reply that was cut short has no grade, and counts as wrong here.
    greedy = np.array([bool(replies[0]["correct"]) for replies in asked], dtype=float)
    draws = np.random.default_rng(0).integers(len(asked), size=(1000, len(asked)))
    first_tokens, table = sum(replies[0]["tokens"] for replies in asked), []
    axes = (chart := Figure(figsize=(5, 3.2), layout="constrained")).subplots()
    for name, settings in ways.items():
        points = []
        for setting, vote in settings.items():
            winners, used = zip(*map(vote, asked), strict=True)
            right = np.array([bool(winner["correct"]) for winner in winners], dtype=float)
            cost = sum(r["tokens"] for replies, n in zip(asked, used, strict=True) for r in replies[:n]) / first_tokens
            low, high = np.quantile((right - greedy)[draws].mean(1), [0.025, 0.975])
            gain = f"{(right - greedy).mean():+.3f} ({low:+.3f} to {high:+.3f})"
            table.append([name, str(setting), f"{cost:.1f}", figure(right.mean()), gain])
            points.append((cost, right.mean()))
        axes.plot(*zip(*points, strict=True), "o-", label=name)
    print(markdown_table(("Vote", "Answers or threshold", "Tokens", "Accuracy", "Gain over greedy"), table))
    if args.plot:
        axes.set(xlabel="Tokens, as a multiple of the greedy answer's", ylabel="Accuracy")
        axes.legend()
        chart.savefig(args.plot, dpi=110)


if __name__ == "__main__":
    main()
