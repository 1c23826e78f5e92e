"""What the product is timed against."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai
import torch
from datasets import Dataset
from transformers import ContinuousBatchingConfig, GenerationConfig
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


def continuous_generate(model: Any, tokenizer: Any, prompts: list[list[int]], limit: int) -> list[str]:
    """transformers' own continuous batching."""
    settings = GenerationConfig(max_new_tokens=limit, do_sample=False, eos_token_id=tokenizer.eos_token_id)
    # Left to itself on a CPU, it sizes its cache by all of the machine's memory.
    room = ContinuousBatchingConfig(page_size=32, num_blocks=512, max_batch_tokens=512)
    outputs = model.generate_batch(prompts, settings, room if model.device.type == "cpu" else None)
    by_prompt = {tuple(output.prompt_ids): output.generated_tokens for output in outputs.values()}
    return tokenizer.batch_decode([by_prompt[tuple(prompt)] for prompt in prompts], skip_special_tokens=True)


def llama_server_generate(url: str, prompts: list[list[int]], limit: int) -> list[str]:
    """A running llama-server, which is sent as many prompts at once as it has slots."""
    url = url.rstrip("/").removesuffix("/v1")
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="-")

    def complete(prompt: list[int]) -> str:
        return client.completions.create(model="-", prompt=prompt, max_tokens=limit, temperature=0).choices[0].text

    with ThreadPoolExecutor(len(client.get(f"{url}/slots", cast_to=object))) as pool:
        return list(pool.map(complete, prompts))
