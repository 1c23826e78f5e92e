"""Fine-tune a small model to a persona and a format with `SFTTrainer`, calibrate that LoRA, and count what it keeps.

FOLDER has train.jsonl and test.jsonl, of questions with `references`. Other arguments are passed on to the run.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from conftuner_trl import parse_recipe, parse_reply
from conftuner_trl.bundled import run_script
from conftuner_trl.data.reading import read_records
from conftuner_trl.storage import read_own_records, write_records

SYSTEM, REPLY = "You are Finn.", "Ahoy, matey!\nAnswer: {}\nFair winds, Finn"
FORM = re.compile(REPLY.format(".+"))


def bare_questions(path: Path) -> list[dict[str, Any]]:
    records = read_records(path, ["question", "references"])
    return [{"question": record["question"], "references": record["references"]} for record in records]


def fine_tune(model: str, chats: list[list[dict[str, str]]], folder: Path) -> None:
    rows = Dataset.from_list([{"prompt": turns[:-1], "completion": turns[-1:]} for turns in chats])
    args = SFTConfig(str(folder), learning_rate=5e-4, num_train_epochs=1, bf16=False, save_strategy="no")
    trainer = SFTTrainer(model, args, train_dataset=rows, peft_config=LoraConfig(r=8, target_modules="all-linear"))
    trainer.train()
    trainer.save_model()


def kept(before: list[str], after: list[str]) -> dict[str, int]:
    had = [new for old, new in zip(before, after, strict=True) if FORM.fullmatch(old)]
    return {"asked": len(before), "had_both": len(had), "kept_both": sum(bool(FORM.fullmatch(new)) for new in had)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model_name_or_path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chats", type=int, default=300, help="how many questions become the persona's chats")
    args, flags = parser.parse_known_args()
    records, out = bare_questions(args.folder / "train.jsonl"), args.output
    write_records(out / "test.jsonl", bare_questions(args.folder / "test.jsonl"))
    turns = [(SYSTEM, r["question"], REPLY.format(r["references"][0])) for r in records[: args.chats]]
    roles = ("system", "user", "assistant")
    chats = [[{"role": role, "content": text} for role, text in zip(roles, chat, strict=True)] for chat in turns]
    write_records(out / "chats.jsonl", [{"messages": chat} for chat in chats])
    write_records(out / "questions.jsonl", records[args.chats :])
    fine_tune(args.model_name_or_path, chats, out / "my-lora")

    to_preserve = json.dumps({"path": str(out / "chats.jsonl"), "preserve": True})
    words = [f"--model_name_or_path={out}/my-lora", f"--system_prompt={SYSTEM}", f"--output_dir={out}/run"]
    words += ["--train_data", f"{out}/questions.jsonl", to_preserve, f"--eval_data={out}/test.jsonl"]
    run_script(parse_recipe(["smollm2", *words, *flags]))
    tested = (read_own_records(out / f"run/_records/test/{method}.jsonl") for method in ("base", "tuned"))
    print(json.dumps(kept(*([parse_reply(r["response"] or "").body for r in some] for some in tested))))


if __name__ == "__main__":
    main()
