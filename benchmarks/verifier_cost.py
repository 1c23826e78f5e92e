"""The time to rate a reply and all its sentences, beside one plain forward pass of the base model over the same row."""

import argparse
import json
import random
from dataclasses import replace
from functools import partial

import torch
from meters import timed

from conftuner_trl import ConfidentModel
from conftuner_trl.storage import read_own_records


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a verifier's folder")
    parser.add_argument("file", help="plain rows")
    parser.add_argument("--rows", type=int, default=20)
    args = parser.parse_args()
    verifier = ConfidentModel(args.run)
    base = replace(verifier.local.source, adapter=None).load()
    # Rows with different prompts, so that none is rated on the keys and values that another left.
    rows = {json.dumps(row["messages"][:-1]): row["messages"] for row in read_own_records(args.file)}
    seconds = []
    for messages in random.Random(0).sample(list(rows.values()), args.rows + 1):
        row = verifier.rater.encode(verifier.read([("", {"messages": messages})])[0])
        plain = partial(base, torch.tensor([row.prompt_ids + row.answer_ids]), use_cache=False, logits_to_keep=1)
        seconds.append((timed(partial(verifier.rate, messages))[0], timed(plain)[0]))
    rating, forward = (sum(times) / args.rows for times in zip(*seconds[1:], strict=True))  # the first loads weights
    print(json.dumps({"rating_seconds": rating, "forward_seconds": forward, "rating_over_forward": rating / forward}))


if __name__ == "__main__":
    main()
