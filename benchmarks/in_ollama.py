"""What serving does to the stated confidence: ask Ollama's models the questions that a run was evaluated on."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import openai

from conftuner_trl.evaluation.comparison import compare
from conftuner_trl.evaluation.formatting import figure, markdown_table
from conftuner_trl.evaluation.scores import score
from conftuner_trl.grading import get_grader, grade
from conftuner_trl.models.answering import with_completion
from conftuner_trl.models.chat import Completion
from conftuner_trl.prompting.prompts import Prompt
from conftuner_trl.records import Record
from conftuner_trl.storage import read_own_records

HEADINGS = ("Served", "Same reply", "Stated", "Accuracy", "AUROC", "ECE", "AUROC less the adapter's")
BARE = Prompt(None, ())  # the exported template has the model's own prompt


def line(name: str, replies: list[Record], adapters: list[Record]) -> list[str]:
    same = sum(
        (a["response"] or "").strip() == (b["response"] or "").strip() for a, b in zip(replies, adapters, strict=True)
    )
    found, gain = score(replies), compare(replies, adapters).get("auroc")
    change = f"{gain.value:+.3f} ({gain.low:+.3f} to {gain.high:+.3f})" if gain and replies is not adapters else ""
    stated = sum(reply["confidence"] is not None for reply in replies)
    return [name, str(same), str(stated), *(figure(found[key]) for key in ("accuracy", "auroc", "ece")), change]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path, help="a run's _records/SET/tuned.jsonl")
    parser.add_argument("models", nargs="+", help="their names in Ollama")
    parser.add_argument("--url", default="http://127.0.0.1:11434/v1")
    parser.add_argument("--limit", type=int, default=128, help="the longest reply")
    args = parser.parse_args()
    client, adapters = openai.OpenAI(base_url=args.url, api_key="-"), read_own_records(args.records)
    grader = get_grader("auto", questions=adapters)

    def ask(model: str, record: Record) -> Record:
        # This route samples unless it is told not to, whatever the Modelfile says.
        options = {"messages": BARE.messages(record), "max_tokens": args.limit, "temperature": 0}
        reply = client.chat.completions.create(model=model, **options)
        return with_completion(record, Completion(reply.choices[0].message.content), BARE, None)

    adapters = grade([record | {"correct": None} for record in adapters], grader, "percent")
    table = [line("The adapter", adapters, adapters)]
    for model in args.models:
        with ThreadPoolExecutor(8) as pool:
            replies = list(pool.map(partial(ask, model), adapters))
        table.append(line(model, grade(replies, grader, "percent"), adapters))
    print(markdown_table(HEADINGS, table))


if __name__ == "__main__":
    main()
