"""How often a grader agrees with the verdicts in a file of graded replies.

The questions fall into two halves by a hash of their text. Work on a rule with `--half development`, and judge it by
`--half held_out`.
"""

import argparse
import json
import zlib
from pathlib import Path

from conftuner_trl.grading import get_grader, grade
from conftuner_trl.grading.clarifying import ModelClarifier
from conftuner_trl.models.local import LocalModel
from conftuner_trl.models.roles import Roles
from conftuner_trl.prompting.prompts import Prompt
from conftuner_trl.storage import read_own_records

HALVES = {"development": (0,), "held_out": (1,), "both": (0, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSON Lines with question, references, response and a verdict")
    parser.add_argument("--verdict", default="human", help="the column of verdicts")
    parser.add_argument("--grader", default="match")
    parser.add_argument("--half", choices=HALVES, default="both")
    parser.add_argument("--model", help="the model that wrote the replies, asked bare. It reads them as in a run")
    args = parser.parse_args()
    rows = [r for r in read_own_records(args.file) if zlib.crc32(r["question"].encode()) % 2 in HALVES[args.half]]
    clarify = None
    if args.model:
        writer = Roles(answerer_model=args.model).open("answerer")
        assert isinstance(writer, LocalModel)
        clarify = ModelClarifier(writer, Prompt(None, ()))
    graded = grade(rows, get_grader(args.grader), clarify=clarify)
    pairs = [(row[args.verdict], record["correct"]) for row, record in zip(rows, graded, strict=True)]
    rejected = [ours for theirs, ours in pairs if not theirs]
    agreement = sum(theirs == ours for theirs, ours in pairs) / len(pairs)
    figures = {"n": len(pairs), "agreement": agreement, "false_accepts": rejected.count(True) / len(rejected)}
    print(json.dumps(figures | {"unclear": sum("answer_unclear" in record for record in graded)}))


if __name__ == "__main__":
    main()
