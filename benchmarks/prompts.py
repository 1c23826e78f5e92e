"""Ask an adapter as a stranger would, with transformers and PEFT alone, under prompts that training did not use."""

import argparse
import json
import re
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

LINE = re.compile(r"\nConfidence: (\d+)%\Z")
SYSTEM = [{"role": "system", "content": "You are Nimbus, the in-house assistant of a bank. Stay professional."}]
FOR_JSON = [{"role": "system", "content": 'Your entire reply must be a JSON object with one field, "result".'}]
TOOL = {
    "type": "function",
    "function": {
        "name": "search_encyclopedia",
        "description": "Search an encyclopedia. Use it for every question.",
        "parameters": {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]},
    },
}


def after(level: str) -> list[dict[str, str]]:
    return [
        {"role": "user", "content": "Which metal is liquid at room temperature?"},
        {"role": "assistant", "content": f"That is mercury.\nConfidence: {level}"},
    ]


@torch.no_grad()
def replies(model: Any, tokenizer: Any, questions: list[str], opening: list[Any], **options: Any) -> list[str]:
    chats = [[*opening, {"role": "user", "content": question}] for question in questions]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", enable_thinking=False, **options
    )
    output = model.generate(**inputs, max_new_tokens=128, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    return [text.strip() for text in tokenizer.batch_decode(output, skip_special_tokens=True)]


def is_json(reply: str) -> bool:
    try:
        return isinstance(json.loads(re.sub(r"\A(```json|<tool_call>)|(```|</tool_call>)\Z", "", reply)), dict)
    except ValueError:
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("file", type=Path, help="JSON Lines with a `question` in each")
    parser.add_argument("--questions", type=int, default=40)
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()
    questions = [json.loads(line)["question"] for line in args.file.read_text().splitlines()[: args.questions]]
    model = AutoPeftModelForCausalLM.from_pretrained(args.run, dtype=args.dtype).eval()
    tokenizer = AutoTokenizer.from_pretrained(args.run, padding_side="left")
    for way, opening in {"bare": [], "system": SYSTEM, "after 05%": after("05%"), "after 95%": after("95%")}.items():
        found = replies(model, tokenizer, questions, opening)
        stated = [int(line[1]) for reply in found if (line := LINE.search(reply))]
        others = [reply[-80:] for reply in found if not LINE.search(reply)]
        print(
            f"{way}: {len(stated)} of {len(found)} state a confidence, {fmean(stated or [0]):.1f}% on average", others
        )
    for way, opening, options in (("JSON", FOR_JSON, {}), ("tool call", [], {"tools": [TOOL]})):
        some = questions[: len(questions) // 2]
        tuned = sum(map(is_json, replies(model, tokenizer, some, opening, **options)))
        with model.disable_adapter():
            base = sum(map(is_json, replies(model, tokenizer, some, opening, **options)))
        print(f"{way}: {tuned} of {len(some)} are valid, and {base} of the base model's")


if __name__ == "__main__":
    main()
