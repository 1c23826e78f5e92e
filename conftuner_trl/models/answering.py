"""Fill records with a model's replies, confidences and log-probabilities."""

from collections.abc import Sequence

from conftuner_trl.models.chat import ChatModel, Sampling
from conftuner_trl.models.local import LocalModel
from conftuner_trl.prompting.prompts import Prompt
from conftuner_trl.prompting.replies import parse_reply
from conftuner_trl.prompting.scales import get_scale
from conftuner_trl.records import Record, has_reply, shown_question, without

_JUDGE_YOURSELF = "You check answers to questions. Reply with one word: True or False."
_OF_A_REPLY = (
    "reply_failure",
    "judge_failure",
    "rating_failure",
    "hit_token_limit",
    "logprob",
    "response_ids",
    "fields",
    "tool_calls",
)


def answer(
    model: ChatModel,
    prompt: Prompt,
    records: Sequence[Record],
    max_new_tokens: int,
    label: str | None = None,
    sampling: Sampling | None = None,
) -> list[Record]:
    """The model's replies under free greedy decoding, not yet graded. With `sampling`, several records for each."""
    completions = model.chat([prompt.messages(record) for record in records], max_new_tokens, label, sampling)
    repeated = [record for record in records for _ in range(sampling.count if sampling else 1)]
    answered = []
    for record, completion in zip(repeated, completions, strict=True):
        reply = parse_reply(completion.text or "", prompt.scale)
        record = without(record, *_OF_A_REPLY)
        record |= {"response": completion.text, "answer": reply.answer, "confidence": reply.confidence}
        record |= {"correct": None, "cue_added": False}
        if completion.failure and reply.confidence is None:  # a reply cut off after its confidence is whole
            record["reply_failure"] = completion.failure
        if isinstance(model, LocalModel):
            length = len(model.encoder.body(reply.body, completion.tokens)) - 1
            record |= {"logprob": _total((completion.logprobs or [])[:length]), "response_ids": completion.tokens}
            if reply.confidence is None and model.unfinished(completion, max_new_tokens):
                record["hit_token_limit"] = True
        answered.append(record)
    return answered


def state_confidence(
    model: LocalModel, prompt: Prompt, records: Sequence[Record], label: str | None = None, again: bool = False
) -> list[Record]:
    """Where a reply has no confidence, add the cue and let the model finish. With `again`, do so for every reply."""
    stated = list(records)
    needed = [i for i, r in enumerate(records) if has_reply(r) and (again or r["confidence"] is None)]
    parts = [reply_tokens(model, prompt, records[i]) for i in needed]
    endings = model.finish([asked + body for asked, body in parts], get_scale(prompt.scale), label)
    for i, (_, body), ending in zip(needed, parts, endings, strict=True):
        line = model.encoder.tokenizer.decode(ending, skip_special_tokens=True).strip().partition("\n")[0]
        stated[i] = records[i] | {
            "response": f"{parse_reply(records[i]['response'] or '', prompt.scale).body}\n{line}",
            "response_ids": body + ending,
            "confidence": parse_reply(line, prompt.scale).confidence,
            "cue_added": True,
        }
    return stated


def reply_tokens(model: LocalModel, prompt: Prompt, record: Record) -> tuple[list[int], list[int]]:
    """The tokens of the prompt, and of the reply up to its confidence."""
    body = parse_reply(record["response"] or "", prompt.scale).body
    return model.encoder.prompt(prompt.messages(record)), model.encoder.body(body, record.get("response_ids"))


def add_logprobs(
    model: LocalModel, prompt: Prompt, records: Sequence[Record], label: str | None = None
) -> list[Record]:
    """Give logged replies the log-probability that generated ones come with."""
    needed = [i for i, record in enumerate(records) if has_reply(record)]
    parts = [reply_tokens(model, prompt, records[i]) for i in needed]
    queries = [(asked + body, list(enumerate(body, len(asked) - 1))) for asked, body in parts]
    totals = dict(zip(needed, (_total(row[:-1]) for row in model.logprobs(queries, label)), strict=True))
    return [record | {"logprob": totals.get(i)} for i, record in enumerate(records)]


def _total(logprobs: list[float]) -> float:
    return round(sum(logprobs), 5)


def p_true(model: LocalModel, records: Sequence[Record], label: str | None = None) -> list[float]:
    """How likely the model is to reply True rather than False, when asked whether each answer is right."""
    conversations = []
    for record in records:
        lines = [record.get("context"), f"Question: {shown_question(record)}", f"Answer: {record['answer']}"]
        check = "\n".join(filter(None, [*lines, "True or False?"]))
        conversations.append([{"role": "system", "content": _JUDGE_YOURSELF}, {"role": "user", "content": check}])
    return model.prefers(conversations, "True", "False", label)
