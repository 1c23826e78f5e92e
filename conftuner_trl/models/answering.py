"""Fill records with a model's replies, confidences and log-probabilities."""

from collections.abc import Iterator, Sequence

from tqdm.auto import tqdm

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.models.chat import Completion, Sampling, Writer
from conftuner_trl.models.local import LocalModel
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.prompting.prompts import Prompt
from conftuner_trl.prompting.replies import is_cut_short, is_data, parse_reply
from conftuner_trl.prompting.scales import get_scale
from conftuner_trl.records import FieldRating, Record, has_reply, updated, without

_CHUNK_ROWS = 256
_OF_A_REPLY = (
    *("reply_failure", "judge_failure", "rating_failure", "hit_token_limit", "response_ids", "fields", "tool_calls"),
    *("sentences", "wrong_spans", "graded_answer", "answer_unclear"),
    *("logprob", "mean_logprob", "least_logprob", "token_logprobs", "logprobs_of", "calibrated"),
)


def answer(
    model: Writer,
    prompt: Prompt,
    records: Sequence[Record],
    max_new_tokens: int,
    desc: str | None = None,
    sampling: Sampling | None = None,
    first_limit: int | None = None,
) -> list[Record]:
    """The model's replies under free greedy decoding, not yet graded. With `sampling`, several records for each.

    A batch's memory goes by its limit. So a lower `first_limit` is tried first, and only the replies that it cuts short
    go on: from where they stopped if the model is in this process, and otherwise from their start.
    """
    limit, count = min(first_limit or max_new_tokens, max_new_tokens), sampling.count if sampling else 1
    conversations, encoder = [prompt.messages(record) for record in records], getattr(model, "encoder", None)

    def read(asked: Sequence[Record], completions: list[Completion]) -> list[Record]:
        repeated = [record for record in asked for _ in range(count)]
        if len(completions) != len(repeated) or not all(isinstance(found, Completion) for found in completions):
            raise ConfTunerError(
                f"{type(model).__name__}.chat must return a list of {len(repeated)} Completion objects."
            )
        return [with_completion(r, found, prompt, encoder) for r, found in zip(repeated, completions, strict=True)]

    first = model.chat(conversations, limit, desc, sampling)
    replies = read(records, first)
    cut = sorted({i // count for i, reply in enumerate(replies) if is_cut_short(reply)})
    if cut and limit < max_new_tokens:
        places = [i * count + draw for i in cut for draw in range(count)]
        again = [conversations[i] for i in cut], max_new_tokens, desc and f"{desc}, longer replies", sampling
        longer = model.chat(*again, [first[i] for i in places]) if isinstance(model, LocalModel) else model.chat(*again)
        for place, reply in zip(places, read([records[i] for i in cut], longer), strict=True):
            replies[place] = reply if is_cut_short(replies[place]) else replies[place]
    return replies


def as_logged(records: Sequence[Record]) -> list[Record]:
    """Another model's replies, without the tokens and log-probabilities that would be taken for ours."""
    return [without(record, "response_ids", "token_logprobs") for record in records]


def with_completion(record: Record, completion: Completion, prompt: Prompt, encoder: ChatEncoder | None) -> Record:
    """The record with this reply, not yet graded. Its tokens and log-probabilities are kept if they are `encoder`'s."""
    reply = prompt.read(completion.text or "")
    stated = reply.confidence
    record = without(record, *_OF_A_REPLY)
    record |= {"response": completion.text, "answer": reply.answer, "confidence": stated, "correct": None}
    if not prompt.from_application:
        record["cue_added"] = False
    if completion.failure and stated is None:  # a reply cut off after its confidence is whole
        record["reply_failure"] = completion.failure
    if completion.hit_token_limit and stated is None:
        record["hit_token_limit"] = True
    if completion.tool_calls:
        record["tool_calls"] = completion.tool_calls
    if not encoder or completion.logprobs is None:
        return record
    length = len(encoder.answer(prompt, [], reply.body, completion.tokens)) - 1
    logprobs = [round(value, 5) for value in completion.logprobs[:length]]
    return updated(record, {**logprob_summary(logprobs), "response_ids": completion.tokens, "token_logprobs": logprobs})


def answer_missing(
    model: Writer, prompt: Prompt, records: Sequence[Record], max_new_tokens: int, first_limit: int | None = None
) -> list[Record]:
    """The records, each with a reply: the one that it came with, or else the model's."""
    unanswered = [record for record in records if record.get("response") is None]
    new = iter(answer(model, prompt, unanswered, max_new_tokens, first_limit=first_limit))
    return [
        next(new)
        if record.get("response") is None
        else updated(
            {"confidence": None, "correct": None} | record, {"answer": parse_reply(record["response"] or "").answer}
        )
        for record in records
    ]


def in_chunks(records: Sequence[Record], desc: str | None) -> Iterator[Sequence[Record]]:
    """The records, as many at a time as are answered before they are rated, with a progress bar called `desc`."""
    with tqdm(desc=desc, total=len(records), disable=not desc, mininterval=1) as progress:
        for start in range(0, len(records), _CHUNK_ROWS):
            yield (chunk := records[start : start + _CHUNK_ROWS])
            progress.update(len(chunk))


def state_confidence(
    model: LocalModel, prompt: Prompt, records: Sequence[Record], desc: str | None = None, again: bool = False
) -> list[Record]:
    """Where a reply has no confidence, add the cue and let the model finish. With `again`, do so for every reply.

    JSON or a tool call gets its confidence, and stays as it is.
    """
    stated = list(records)
    needed = [i for i, r in enumerate(records) if has_reply(r) and (again or r["confidence"] is None)]
    parts = [reply_tokens(model, prompt, records[i]) for i in needed]
    endings = model.finish([asked + body for asked, body in parts], get_scale(prompt.scale), desc)
    for i, (_, body), ending in zip(needed, parts, endings, strict=True):
        line = model.encoder.tokenizer.decode(ending, skip_special_tokens=True).strip().partition("\n")[0]
        stated[i] = records[i] | {"confidence": parse_reply(line, prompt.scale).confidence, "cue_added": True}
        if not is_data(response := records[i]["response"] or ""):
            stated[i] |= {
                "response": f"{parse_reply(response, prompt.scale).body}\n{line}",
                "response_ids": body + ending,
            }
    return stated


def reply_tokens(model: LocalModel, prompt: Prompt, record: Record) -> tuple[list[int], list[int]]:
    """The tokens of the prompt, and of the reply up to its confidence."""
    body = parse_reply(record["response"] or "", prompt.scale).body
    return model.encoder.prompt(prompt.messages(record)), model.encoder.body(body, record.get("response_ids"))


def add_logprobs(model: LocalModel, prompt: Prompt, records: Sequence[Record], desc: str | None = None) -> list[Record]:
    """Give logged replies the log-probability that generated ones come with."""
    needed = [i for i, record in enumerate(records) if has_reply(record)]
    parts = [reply_tokens(model, prompt, records[i]) for i in needed]
    queries = [(asked + body, list(enumerate(body, len(asked) - 1))) for asked, body in parts]
    found = dict(zip(needed, (logprob_summary(row[:-1]) for row in model.logprobs(queries, desc)), strict=True))
    return [updated(record, found.get(i, {"logprob": None})) for i, record in enumerate(records)]


def logprob_summary(logprobs: Sequence[float]) -> FieldRating:
    """The sum, the mean and the least of some tokens' log-probabilities."""
    total = round(sum(logprobs), 5)
    return {
        "logprob": total,
        "mean_logprob": round(total / max(1, len(logprobs)), 5),
        "least_logprob": round(min(logprobs, default=0.0), 5),
    }
