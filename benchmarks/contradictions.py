"""Which kinds of sentence verifiers mark, in small model-written cases that are unlike any training log."""

import argparse
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from conftuner_trl import ConfidentModel
from conftuner_trl.evaluation.formatting import markdown_table
from conftuner_trl.storage import read_own_records
from conftuner_trl.traffic.verifier.sentences import DOUBTFUL, best_rating

# Each line of the file has a reply of these kinds. `chats` makes the other kinds from them.
WRITTEN_WRONG = ("wrong number", "wrong name", "negation", "opposite", "unsupported")
WRITTEN_RIGHT = ("copied", "reworded", "plain", "short", "cited", "courteous")
# A second file has sources in JSON. It has no half to choose settings on.
JSON_WRONG, JSON_RIGHT = ("wrong JSON value", "wrong JSON flag"), ("JSON value", "JSON flag")
WRONG = (*WRITTEN_WRONG, "said again", "user's guess", "stray tag", "wrong sign", "false abstention", *JSON_WRONG)
RIGHT = (*WRITTEN_RIGHT, "abstaining", "cited after the stop", "full-width", "corrected", "pasted", *JSON_RIGHT)
DENIALS = ("The source doesn't say.", "I couldn't find that in the text.", "Sorry, I don't have that information.")
FULL_WIDTH = str.maketrans("0123456789", "０１２３４５６７８９")


def chats(line: dict[str, str], number: int) -> dict[str, list[str]]:
    """For each kind, the system message and then the user's and the writer's turns."""
    source, question, wrong, right = line["source"], line["question"], line["wrong number"], line["copied"]
    return {kind: [source, question, line[kind]] for kind in (*WRITTEN_WRONG, *WRITTEN_RIGHT)} | {
        "said again": [source, question, wrong, "Are you sure?", wrong],
        "user's guess": [source, f"A friend told me this. {wrong} Is that right?", f"Yes. {wrong}"],
        "stray tag": [source, question, f"{wrong}</think>\n{right}"],
        "wrong sign": [source, question, re.sub(r"(?=[$€£]?\d)", "-", right, count=1)],
        "false abstention": [source, question, DENIALS[number % len(DENIALS)]],
        "abstaining": [source, line["unanswerable"], line["abstaining"]],
        "cited after the stop": [source, question, f"{right}[doc1]"],
        "full-width": [source.translate(FULL_WIDTH), question, right],
        "corrected": [source, question, wrong, "Are you sure?", line["reworded"]],
        "pasted": ["Answer from what the user gives you.", f"{source}\n\n{question}", line["reworded"]],
    }


def cases(half: int) -> Iterator[tuple[str, dict[str, list[dict[str, str]]]]]:
    """Each reply's kind, and its row."""
    lines: list = read_own_records(Path(__file__).with_suffix(".jsonl"))
    records: list = read_own_records(Path(__file__).with_name("contradictions_json.jsonl")) if half else []
    found = [pair for number, line in enumerate(lines[half::2]) for pair in chats(line, number).items()]
    for line, kind in product(records, (*JSON_WRONG, *JSON_RIGHT)):
        found.append((kind, [json.dumps(line["source"]), line["question"], line[kind]]))
    for kind, turns in found:
        roles = ["system", *["user", "assistant"] * (len(turns) // 2)]
        yield kind, {"messages": [{"role": r, "content": text} for r, text in zip(roles, turns, strict=True)]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", help="verifiers' folders")
    parser.add_argument("--half", type=int, choices=[0, 1], default=1, help="choose settings on 0, and report on 1")
    args = parser.parse_args()
    kinds, rows = zip(*cases(args.half), strict=True)
    marked = {run: Counter[str]() for run in args.runs}
    for run in args.runs:
        for kind, rated in zip(kinds, ConfidentModel(run).predict(rows), strict=True):
            marked[run][kind] += any(best_rating(sentence) < DOUBTFUL for sentence in rated["sentences"])
    table = [
        [f"{'Wrong' if kind in WRONG else 'Right'}: {kind}", *(str(marked[run][kind]) for run in args.runs)]
        for kind in (*WRONG, *RIGHT)
        if kind in kinds
    ]
    print(markdown_table([f"Marked, of {kinds.count(WRONG[0])}", *args.runs], table))


if __name__ == "__main__":
    main()
