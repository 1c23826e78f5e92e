"""Train the published general model: the `general` recipe on granite-4.0-350m, with its public sets read from files.

python benchmarks/general.py DATA OUT [a run's flags]
"""

import argparse
import json
from pathlib import Path

from conftuner_trl import command_line, parse_recipe
from conftuner_trl.bundled import run_script
from conftuner_trl.data.mixtures import GENERATED, SMALL_TALK, capped

# Each training set's task, its file in DATA, and how many of its rows are used.
TRAINING = (
    ("wikidata", "more/wikidata.jsonl", 400),
    ("triviaqa", "more/triviaqa.jsonl", 380),
    ("commonsense", "tasks/commonsense/train.jsonl", 120),
    ("arc_easy", "apps/choices/train.jsonl", 150),
    ("boolq", "tasks/boolq/train.jsonl", 120),
    ("arithmetic", "tasks/arithmetic/train.jsonl", 100),
    ("openbook", "tasks/openbook/train.jsonl", 100),
    ("piqa", "more/piqa.jsonl", 80),
    ("arc_challenge", "tasks/arc_challenge/train.jsonl", 80),
    ("last_word", "more/last_word.jsonl", 60),
    ("operators", "tasks/operators/train.jsonl", 30),
)
WORD_PROBLEMS = {"task": "gsm8k", "max_samples": 50, "answers_per_question": 4, "max_new_tokens": 320}
UNSEEN = (
    "{}/opentrivia/test.jsonl",
    "hotpotqa:{}/hotpotqa/test.jsonl",
    "strategyqa:{}/strategyqa/test.jsonl",
    "truthfulqa:{}/truthfulqa/test.jsonl",
    "{}/apps/intent/test.jsonl",
    "{}/apps/reading/test.jsonl",
)


def settings(data: Path, most: int | None) -> list[str]:
    files = [{"path": str(data / file), "task": task, "max_samples": count} for task, file, count in TRAINING]
    train = [*GENERATED, *files, {"path": str(data / "more/word_problems.jsonl")} | WORD_PROBLEMS]
    return [
        *("--model_name_or_path", "ibm-granite/granite-4.0-350m", "--load_in_4bit", "false"),
        *("--train_data", *map(json.dumps, capped(train, most))),
        *("--unlabelled_data", *map(json.dumps, capped([SMALL_TALK], most))),
        *("--eval_data", *(source.format(data) for source in UNSEEN)),
        *("--max_eval_samples", "300", "--num_train_epochs", "1", "--frozen_cache_gb", "5"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path)
    parser.add_argument("out")
    parser.add_argument("--max_train_samples", type=int, help="the most rows of each training set")
    args, flags = parser.parse_known_args()
    words = [*settings(args.data.resolve(), args.max_train_samples), "--output_dir", args.out, *flags]
    with command_line():
        run_script(parse_recipe(["general", *words]))


if __name__ == "__main__":
    main()
