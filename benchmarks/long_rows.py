"""Peak memory of answering, rating and training on one long row, beside a plain forward pass with SDPA."""

import argparse
import json
import random
import tempfile
from typing import Any

import torch
from meters import peak_bytes
from peft import LoraConfig
from workload import RANDOM_MODELS, Workload, make_rows, make_tokenizer

from conftuner_trl import ConfidentModel, ConfTunerConfig, ConfTunerTrainer, CorrectnessCollator, OwnPrompt


def conversation(tokenizer: Any, tokens: int, seed: int) -> list[dict[str, str]]:
    """A prompt of about that many tokens, and a short reply."""
    words = [word for row in make_rows(None, 20) for word in row["question"].split()]
    text = " ".join(random.Random(seed).choices(words, k=tokens))
    asked = tokenizer.decode(tokenizer.encode(text)[:tokens])
    return [{"role": "user", "content": asked}, {"role": "assistant", "content": "The river was first."}]


def make_trainer(workload: Workload, rows: list[dict[str, Any]], own_prompt: bool) -> ConfTunerTrainer:
    """With the recipes' adapter on the top 40% of the layers. Under `own_prompt` it is the `rater` recipe's kind."""
    model = workload.model()
    count = model.config.num_hidden_layers
    top = list(range(count - max(1, round(0.4 * count)), count))
    targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    adapter = LoraConfig(r=16, target_modules=targets, layers_to_transform=top, task_type="CAUSAL_LM")
    settings: dict[str, Any] = workload.settings() | {
        "max_steps": 1,
        "own_prompt": own_prompt,
        "activation_checkpointing": True,
    }
    collator = CorrectnessCollator(workload.tokenizer, OwnPrompt() if own_prompt else None, max_length=None)
    return ConfTunerTrainer(model, ConfTunerConfig(**settings), collator, rows, peft_config=adapter)


def measure(workload: Workload, tokens: int, parts: list[str]) -> dict[str, float]:
    """Megabytes of tensors above the weights."""
    messages, model = conversation(workload.tokenizer, tokens, 0), ConfidentModel(workload.scratch, max_new_tokens=4)
    model.rate(conversation(workload.tokenizer, 8, 0))  # loads the weights

    def plain() -> int:
        base, inputs = workload.model(), torch.tensor([model.local.encoder.prompt(messages)], device=workload.device)
        with torch.no_grad():
            return peak_bytes(lambda: base(inputs, use_cache=False, logits_to_keep=1), workload.device)

    def training() -> int:
        trainer = make_trainer(workload, [{"messages": messages, "correct": True}], own_prompt=False)
        return peak_bytes(trainer.train, workload.device)

    ways = {
        "plain": plain,
        "rating": lambda: peak_bytes(lambda: model.rate(messages), workload.device),
        "answering": lambda: peak_bytes(lambda: model.local.chat([messages[:1]], 4), workload.device),
        "training": training,
    }
    peaks = {part: round(ways[part]() / 1e6, 1) for part in parts}
    return peaks | ({"rating_over_plain": peaks["rating"] / peaks["plain"]} if {"rating", "plain"} <= {*parts} else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=RANDOM_MODELS, default="smollm2-135m", help="an architecture")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--tokens", type=int, nargs="+", default=[4_000, 16_000, 32_000])
    parser.add_argument("--only", nargs="+", default=["plain", "rating", "answering", "training"])
    args = parser.parse_args()
    tokenizer = make_tokenizer(make_rows(None, 200))
    with tempfile.TemporaryDirectory() as scratch:
        workload = Workload(args.model, args.device, tokenizer, scratch)
        for part in (workload.model(), tokenizer):
            part.save_pretrained(f"{scratch}/base")
        workload.name = f"{scratch}/base"
        rows = [{"messages": conversation(tokenizer, 8, i), "correct": i % 2} for i in range(4)]
        trainer = make_trainer(workload, rows, own_prompt=True)
        trainer.train()
        trainer.save_model()
        del trainer
        for tokens in args.tokens:
            print(json.dumps({"tokens": tokens} | measure(workload, tokens, args.only)), flush=True)


if __name__ == "__main__":
    main()
