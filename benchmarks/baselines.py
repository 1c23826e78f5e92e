"""What the product is timed against."""

from typing import Any

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer
from workload import Workload, lora

from conftuner_trl import CorrectnessCollator, tokenized_brier_score
from conftuner_trl.records import Record

PAPER_BATCH = 4


def paper_backward(model: Any, collator: CorrectnessCollator, rows: list[Record]) -> float:
    """The authors' method: padded batches of 4, with full logits and a cross-entropy at every position."""
    digits, total = collator.levels.children[()], 0.0
    for start in range(0, len(rows), PAPER_BATCH):
        batch = collator(rows[start : start + PAPER_BATCH])
        tokens, mask = batch["input_ids"].to(model.device), batch["attention_mask"].to(model.device)
        logits = model(input_ids=tokens, attention_mask=mask, labels=tokens, use_cache=False).logits
        levels = logits[torch.arange(len(tokens)), batch["confidence_position"]][:, digits]
        loss = tokenized_brier_score(levels, batch["correct"]).sum() / len(rows)
        loss.backward()
        total += loss.item()
        del logits
    return total


def stock_trainer(workload: Workload, rows: list[Record]) -> SFTTrainer:
    """TRL's own trainer, on the same tokens."""
    batch = workload.collator()(rows)
    tokens = [
        row[: end + 1].tolist() for row, end in zip(batch["input_ids"], batch["confidence_position"], strict=True)
    ]
    return SFTTrainer(
        workload.model(),
        SFTConfig(**workload.settings()),
        train_dataset=Dataset.from_dict({"input_ids": tokens}),
        processing_class=workload.tokenizer,
        peft_config=lora(),
    )


def padded_generate(model: Any, tokenizer: Any, prompts: list[list[int]], batch_size: int, limit: int) -> list[str]:
    replies = []
    for start in range(0, len(prompts), batch_size):
        batch = tokenizer.pad(
            {"input_ids": prompts[start : start + batch_size]}, padding_side="left", return_tensors="pt"
        )
        output = model.generate(
            **batch.to(model.device), max_new_tokens=limit, do_sample=False, pad_token_id=tokenizer.pad_token_id
        )
        replies += tokenizer.batch_decode(output[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    return replies
