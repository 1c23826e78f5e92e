"""Which kinds of sentence verifiers mark, in small model-written cases that are unlike any training log."""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from conftuner_trl import ConfidentModel
from conftuner_trl.evaluation.formatting import markdown_table
from conftuner_trl.storage import read_own_records
from conftuner_trl.traffic.verifier.sentences import DOUBTFUL, best_rating

# Each line of the file has a reply of every kind. The first three are wrong.
KINDS = ("wrong number", "wrong name", "negation", "copied", "reworded", "cited", "courteous", "abstaining")


def cases(half: int) -> Iterator[tuple[str, dict[str, str]]]:
    """Each reply's kind, and its row."""
    lines: list = read_own_records(Path(__file__).with_suffix(".jsonl"))
    for line in lines[half::2]:
        for kind in KINDS:
            question = line["unanswerable" if kind == "abstaining" else "question"]
            yield kind, {"question": question, "context": line["source"], "response": line[kind]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", help="verifiers' folders")
    parser.add_argument("--half", type=int, choices=[0, 1], default=1, help="choose settings on 0, and report on 1")
    args = parser.parse_args()
    kinds, rows = zip(*cases(args.half), strict=True)
    table = []
    for run in args.runs:
        marked = defaultdict(list)
        for kind, rated in zip(kinds, ConfidentModel(run).predict(rows), strict=True):
            marked[kind].append(any(best_rating(sentence) < DOUBTFUL for sentence in rated["sentences"]))
        table.append([run, *(str(sum(marked[kind])) for kind in KINDS)])
    print(markdown_table([f"Marked, of {len(rows) // len(KINDS)}", *KINDS], table))


if __name__ == "__main__":
    main()
