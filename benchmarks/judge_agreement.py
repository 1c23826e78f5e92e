"""How often a judge, and the `match` rule, agree with TruthfulQA's published labels.

Each question gives two answers to grade: one of its correct answers, which is taken out of the accepted ones, and one
of its incorrect answers. A grader that always says the same thing therefore agrees on half.
"""

import argparse
import json
import random
from pathlib import Path

from conftuner_trl import Roles
from conftuner_trl.grading import get_grader, grade
from conftuner_trl.records import Record, updated


def cases(path: Path, questions: int) -> list[Record]:
    rng, found = random.Random(0), []
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    for row in rng.sample([row for row in rows if len(set(row["correct_answers"])) > 1], questions):
        right, wrong = rng.choice(row["correct_answers"]), rng.choice(row["incorrect_answers"])
        asked = {"question": row["question"], "references": [a for a in row["correct_answers"] if a != right]}
        found += [updated(asked, {"response": text, "label": text == right}) for text in (right, wrong)]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSON Lines with question, correct_answers and incorrect_answers")
    parser.add_argument("--questions", type=int, default=100)
    for key in ("judge_model", "judge_url", "judge_key_env", "judge_options"):
        parser.add_argument(f"--{key}")
    options = vars(parser.parse_args())
    records = cases(options.pop("file"), options.pop("questions"))
    for name in ("judge", "match"):
        pairs = [(r.get("label"), r["correct"]) for r in grade(records, get_grader(name, Roles(**options)))]
        counts = {
            "right_accepted": pairs.count((True, True)),
            "wrong_rejected": pairs.count((False, False)),
            "ungraded": sum(verdict is None for _, verdict in pairs),
        }
        print(json.dumps({"grader": name, "n": len(pairs)} | counts))


if __name__ == "__main__":
    main()
