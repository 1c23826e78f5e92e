"""How much of the gap to a strong model each order closes, from `evaluate` and `cascade` on the same questions."""

import argparse
from pathlib import Path

import numpy as np

from conftuner_trl.evaluation.formatting import figure, markdown_table
from conftuner_trl.paper.routing import BUDGETS, accuracy_curve, ranked_by
from conftuner_trl.records import Record
from conftuner_trl.storage import read_own_records

SHOWN, JUDGED = (0.0, 0.1, 0.3, 0.5, 1.0), 0.3
SUFFIX = ".routed.jsonl"


def gap_closed(small: list[Record], strong: list[Record]) -> float:
    curve = np.array(accuracy_curve(small, strong), dtype=float)
    return (curve[BUDGETS.index(JUDGED)] - curve[0]) / (curve[-1] - curve[0])


def lines(title: str, strong: list[Record], tuned: list[Record], logprob: list[Record]) -> list[list[str]]:
    assert [record["question"] for record in strong] == [record["question"] for record in tuned]
    orders = {
        "random": ranked_by(tuned, [0.0] * len(tuned)),
        "logprob": logprob,
        "tuned": tuned,
        "calibrated": ranked_by(tuned, [record.get("calibrated") for record in tuned]),
        # No confidence can do better, on average, without also knowing what the strong model gets right.
        "wrong answers first": ranked_by(tuned, [float(bool(record["correct"])) for record in tuned]),
    }
    draws = np.random.default_rng(0).integers(len(strong), size=(1000, len(strong)))
    table: list[list[str]] = []
    for name, small in orders.items():
        drawn = [gap_closed([small[i] for i in draw], [strong[i] for i in draw]) for draw in draws]
        (low, high), curve = np.nanquantile(drawn, [0.025, 0.975]), accuracy_curve(small, strong)
        closed = f"{gap_closed(small, strong):.0%} ({low:.0%} to {high:.0%})"
        table.append(["" if table else title, name, *(figure(curve[BUDGETS.index(share)]) for share in SHOWN), closed])
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("evaluation", type=Path, help="the folder that `evaluate` wrote")
    parser.add_argument("cascade", type=Path, help="the one that `cascade` wrote, with every answer sent on")
    args = parser.parse_args()
    sets = {}
    for routed in sorted(args.cascade.rglob(f"*{SUFFIX}")):
        name = str(routed.relative_to(args.cascade)).removesuffix(SUFFIX)
        own = (args.evaluation / "_records" / name / f"{method}.jsonl" for method in ("tuned", "logprob"))
        sets[name] = [read_own_records(path) for path in (routed, *own)]
    sets["all, as one stream"] = [[r for records in kind for r in records] for kind in zip(*sets.values(), strict=True)]
    headings = ("Set", "Order", *(f"{share:.0%}" for share in SHOWN), f"Gap closed at {JUDGED:.0%}")
    print(markdown_table(headings, [line for name, records in sets.items() for line in lines(name, *records)]))


if __name__ == "__main__":
    main()
