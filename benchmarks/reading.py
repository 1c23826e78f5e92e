"""The time that `conftuner prepare` takes on a tracing tool's export with a separate file of scores, as it grows."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path


def write_export(folder: Path, rows: int) -> None:
    """Each call's request is JSON in a cell, and every fifth call has a score."""
    with open(folder / "calls.jsonl", "w") as calls, open(folder / "scores.jsonl", "w") as scores:
        for number in range(rows):
            messages = [
                {"role": "system", "content": "Answer from the note."},
                {
                    "role": "user",
                    "content": f"Note {number}: " + "the shop opens at nine. " * 20 + "When does it open?",
                },
            ]
            reply = {"role": "assistant", "content": f"It opens at {number % 12}."}
            print(json.dumps({"trace_id": number, "input": json.dumps(messages), "output": reply}), file=calls)
            if number % 5 == 0:
                print(json.dumps({"trace_id": number, "value": number % 2}), file=scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[10_000, 100_000])
    command = "-m conftuner_trl prepare calls.jsonl --labels scores.jsonl --join trace_id --output plain.jsonl".split()
    for rows in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as scratch:
            write_export(Path(scratch), rows)
            before = resource.getrusage(resource.RUSAGE_CHILDREN)
            subprocess.run([sys.executable, *command], cwd=scratch, check=True, capture_output=True)
            after = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        print(json.dumps({"rows": rows, "cpu_seconds": round(seconds, 1)}), flush=True)


if __name__ == "__main__":
    main()
