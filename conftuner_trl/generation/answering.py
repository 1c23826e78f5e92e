"""Fill records with a model's replies, confidences and log-probabilities."""

import math
from collections.abc import Sequence

from ..grading import read_response
from ..prompts import Prompt
from ..records import Record
from ..replies import parse_reply
from ..scale import get_scale
from .local import LocalModel

_JUDGE_YOURSELF = "You check answers to questions. Reply with one word: True or False."


def answer(
    model: LocalModel, prompt: Prompt, records: Sequence[Record], max_new_tokens: int, label: str | None = None
) -> list[Record]:
    """The model's own replies under free greedy decoding, not yet graded."""
    prompts = [model.encoder.prompt(prompt.messages(record)) for record in records]
    answered = []
    for record, row in zip(records, model.generate(prompts, max_new_tokens, label), strict=True):
        response = model.encoder.decode(row.tokens)
        body = model.encoder.body(parse_reply(response, prompt.scale).body, row.tokens)
        record = record | {"response": response, "answer": None, "confidence": None, "correct": None}
        record |= {"cue_added": False, "logprob": _total(row.logprobs[: len(body) - 1]), "response_ids": row.tokens}
        answered.append(read_response(record, prompt.scale))
    return answered


def state_confidence(
    model: LocalModel, prompt: Prompt, records: Sequence[Record], label: str | None = None, again: bool = False
) -> list[Record]:
    """Where a reply has no confidence, add the cue and let the model finish. With `again`, do so for every reply."""
    stated = list(records)
    needed = [i for i, r in enumerate(records) if r["response"] is not None and (again or r["confidence"] is None)]
    parts = [reply_tokens(model, prompt, records[i]) for i in needed]
    endings = model.finish([asked + body for asked, body in parts], get_scale(prompt.scale), label)
    for i, (_, body), ending in zip(needed, parts, endings, strict=True):
        line = model.encoder.tokenizer.decode(ending, skip_special_tokens=True).strip().partition("\n")[0]
        stated[i] = records[i] | {
            "response": f"{parse_reply(records[i]['response'], prompt.scale).body}\n{line}",
            "response_ids": body + ending,
            "confidence": parse_reply(line, prompt.scale).confidence,
            "cue_added": True,
        }
    return stated


def reply_tokens(model: LocalModel, prompt: Prompt, record: Record) -> tuple[list[int], list[int]]:
    """The tokens of the prompt, and of the reply up to its confidence."""
    body = parse_reply(record["response"], prompt.scale).body
    return model.encoder.prompt(prompt.messages(record)), model.encoder.body(body, record.get("response_ids"))


def add_logprobs(
    model: LocalModel, prompt: Prompt, records: Sequence[Record], label: str | None = None
) -> list[Record]:
    """Give logged replies the log-probability that generated ones come with."""
    needed = [i for i, record in enumerate(records) if record["response"] is not None]
    parts = [reply_tokens(model, prompt, records[i]) for i in needed]
    queries = [(asked + body, list(enumerate(body, len(asked) - 1))) for asked, body in parts]
    totals = dict(zip(needed, (_total(row[:-1]) for row in model.logprobs(queries, label)), strict=True))
    return [record | {"logprob": totals.get(i)} for i, record in enumerate(records)]


def _total(logprobs: list[float]) -> float:
    return round(sum(logprobs), 5)


def p_true(model: LocalModel, records: Sequence[Record], label: str | None = None) -> list[float]:
    """How likely the model is to reply True rather than False, when asked whether each answer is right."""
    words = [model.encoder.text(word, after="\n")[0] for word in ("True", "False")]
    queries = []
    for record in records:
        lines = [record.get("context"), f"Question: {record['question']}", f"Answer: {record['answer']}"]
        check = "\n".join(filter(None, [*lines, "True or False?"]))
        messages = [{"role": "system", "content": _JUDGE_YOURSELF}, {"role": "user", "content": check}]
        tokens = model.encoder.prompt(messages)
        if model.encoder.opening:
            tokens += model.encoder.text("\n</think>\n\n")
        queries.append((tokens, [(len(tokens) - 1, word) for word in words]))
    return [0.5 + math.tanh((true - false) / 2) / 2 for true, false in model.logprobs(queries, label)]
