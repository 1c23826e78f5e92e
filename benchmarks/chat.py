"""How a general model does in ordinary chat: on easy questions, and on messages whose reply claims nothing.

A model wrote and labelled chat.jsonl. None of its lines is in the training mixture.
"""

import argparse
import json
from pathlib import Path

from conftuner_trl import ConfidentModel
from conftuner_trl.grading import get_grader
from conftuner_trl.models.answering import answer
from conftuner_trl.storage import read_own_records, write_records

SURE = 0.8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--limit", type=int, default=128, help="the longest reply")
    parser.add_argument("--replies", help="a file to write them to")
    args = parser.parse_args()
    model, rows = ConfidentModel(args.run), read_own_records(Path(__file__).with_suffix(".jsonl"))
    replies = answer(model.local, model.prompt, rows, args.limit)
    easy = model.grade([reply for reply in replies if reply.get("references")], get_grader("auto"))
    right, talk = [reply for reply in easy if reply["correct"]], [r for r in replies if not r.get("references")]
    found = {
        "easy": len(easy),
        "right": len(right),
        "right_and_sure": sum((reply["confidence"] or 0) >= SURE for reply in right),
        "small_talk": len(talk),
        "with_no_line": sum("Confidence:" not in (reply["response"] or "") for reply in talk),
    }
    if args.replies:
        write_records(args.replies, easy + talk)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
