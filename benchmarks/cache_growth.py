"""The time that `predict` spends in its cache, on a first pass and on a resumed one, as the rows grow."""

import argparse
import json
import random
import tempfile
from functools import partial
from pathlib import Path

from meters import timed

from conftuner_trl.models.answering import in_chunks
from conftuner_trl.models.cache import cached
from conftuner_trl.records import Record

# What `predict` stores for each row: its reply, the reply's log-probabilities, and its levels.
KINDS = ("generate", "base levels", "levels")


def look_up(root: Path, rows: list[Record]) -> None:
    """As `predict` does, a chunk at a time, with results of the usual size that cost nothing to compute."""
    result = [list(range(12)), [random.Random(i).random() for i in range(12)]]
    for chunk in in_chunks(rows, None):
        requests = [[row["id"], *range(40)] for row in chunk]
        for kind in KINDS:
            cached(root, kind, requests, lambda missing: enumerate([result] * len(missing)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[500, 5_000, 50_000, 500_000])
    for count in parser.parse_args().rows:
        rows: list[Record] = [{"id": number} for number in range(count)]
        with tempfile.TemporaryDirectory() as scratch:
            first = timed(partial(look_up, Path(scratch, "cache"), rows))[0]
            # Under another name, it has to be read anew, as in a new process.
            resumed = timed(partial(look_up, Path(scratch, "cache").rename(Path(scratch, "moved")), rows))[0]
        print(json.dumps({"rows": count, "seconds": round(first, 2), "resumed_seconds": round(resumed, 2)}), flush=True)


if __name__ == "__main__":
    main()
