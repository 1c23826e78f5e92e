"""Run the model in the server's process."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from conftuner_trl.engine.sampling import Sampler
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.hub.confident_model import ConfidentModel
from conftuner_trl.records import Record
from conftuner_trl.traffic.serving.backend import RATED
from conftuner_trl.traffic.serving.dialects import Json
from conftuner_trl.traffic.serving.errors import ApiError
from conftuner_trl.traffic.serving.requests import Chat
from conftuner_trl.traffic.serving.tool_calls import split_tool_calls
from conftuner_trl.traffic.serving.worker import Finished, Job, Worker

# Fields that would change the reply or the response, with the values at which they change nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "top_logprobs": (0,),
    "tool_choice": ("auto", "none"),
    "functions": ([],),
}
# Below this, sampling is greedy decoding.
_LEAST_TEMPERATURE = 1e-5


class Embedded:
    """A `Backend` that hands requests to a `Worker`."""

    def __init__(self, model: ConfidentModel, batch_size: int) -> None:
        self.encoder, self.worker = model.local.encoder, Worker(model, batch_size)
        self.worker.start()

    async def complete(self, chat: Chat) -> Json:
        """See `Backend.complete`."""
        async with aclosing(self._events(self._jobs(chat))) as events:
            ended = {index: event async for index, event in events if isinstance(event, Finished)}
        choices = [self._choice(chat, index, ended[index]) for index in sorted(ended)]
        return {"choices": choices, "usage": _usage(chat, list(ended.values()))}

    async def stream(self, chat: Chat) -> AsyncGenerator[Json]:
        """See `Backend.stream`. Where tools are offered, text is held back until it is known not to be a call."""
        jobs, ended = self._jobs(chat), []
        for index in range(len(jobs)):
            yield _chunk(index, {"role": "assistant", "content": ""})
        async with aclosing(self._events(jobs)) as events:
            async for index, event in events:
                if isinstance(event, Finished):
                    ended.append(event)
                    choice = self._choice(chat, index, event)
                    message = choice.pop("message")
                    if chat.body.tools:
                        calls = [call | {"index": i} for i, call in enumerate(message.get("tool_calls", ()))]
                        yield _chunk(index, {"content": message["content"]} | ({"tool_calls": calls} if calls else {}))
                    yield {"choices": [choice | {"delta": {}}]}
                elif not chat.body.tools:
                    yield _chunk(index, {"content": event})
        if chat.body.stream_options and chat.body.stream_options.include_usage:
            yield {"choices": [], "usage": _usage(chat, ended)}

    async def rate(self, record: Record) -> Record:
        """See `Backend.rate`."""
        return await self._result(partial(Job, record))

    async def read_ahead(self, record: Record) -> bool:
        """See `Backend.read_ahead`."""
        if helps := self.worker.reads_ahead:
            await self._result(partial(Job, record, is_partial=True))
        return helps

    async def check_health(self) -> None:
        """See `Backend.check_health`."""
        if not self.worker.is_alive():
            raise ConfTunerError("The model's thread has stopped.")

    async def close(self) -> None:
        """See `Backend.close`."""
        self.worker.inbox.put(None)
        await asyncio.to_thread(self.worker.join)

    async def _result(self, job: Callable[..., Job]) -> Record:
        async with aclosing(self._events([job])) as events:
            (record,) = [event.record async for _, event in events if isinstance(event, Finished)]
        return record

    def _jobs(self, chat: Chat) -> list[Callable[..., Job]]:
        """For each choice that the request asks for, a function that makes its `Job` when given `send`."""
        body = chat.body
        for name, neutral in _UNSUPPORTED.items():
            if (body.model_extra or {}).get(name) not in (None, *neutral):
                message = f"This value of {name} needs an engine: serve with --upstream."
                raise ApiError(400, message, name, "unsupported_value")
        jobs: list[Callable[..., Job]] = []
        seed = uuid.uuid4() if body.seed is None else body.seed
        for index in range(body.n or 1):
            sampler = None
            if body.temperature and body.temperature >= _LEAST_TEMPERATURE:
                sampler = Sampler(body.temperature, 0, [f"{seed} {index}"], 1 if body.top_p is None else body.top_p)
            job = partial(Job, chat.record, prompt=chat.prompt, max_tokens=chat.max_tokens, stop=chat.stop)
            jobs.append(partial(job, sampler=sampler))
        return jobs

    async def _events(self, makers: Sequence[Callable[..., Job]]) -> AsyncGenerator[tuple[int, str | Finished]]:
        """Start the jobs, and yield each one's index with what it sends. Closing this cancels them."""
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[tuple[int, str | Finished | Exception]] = asyncio.Queue()

        def send(index: int, event: str | Finished | Exception) -> None:
            loop.call_soon_threadsafe(events.put_nowait, (index, event))

        jobs = [make(send=partial(send, index)) for index, make in enumerate(makers)]
        unfinished = len(jobs)
        try:
            for job in jobs:
                self.worker.inbox.put(job)
            while unfinished:
                index, event = await events.get()
                if isinstance(event, Exception):
                    raise event
                unfinished -= isinstance(event, Finished)
                yield index, event
        finally:
            for job in jobs:
                job.cancelled = True

    def _choice(self, chat: Chat, index: int, ended: Finished) -> Json:
        content, calls = split_tool_calls(ended.record["response"] or "", chat.record.get("tools") or ())
        logprobs = None
        if chat.body.logprobs and ended.generated:
            tokens = ended.generated.tokens
            entries = [
                {"token": piece, "logprob": value, "bytes": list(self.encoder.token_bytes(token)), "top_logprobs": []}
                for token, piece, value in zip(
                    tokens, self.encoder.pieces(tokens), ended.generated.logprobs, strict=True
                )
            ]
            logprobs = {"content": entries[: len(ended.record["token_logprobs"])]}
        return {
            "index": index,
            "message": {"role": "assistant", "content": content} | ({"tool_calls": calls} if calls else {}),
            "logprobs": logprobs,
            "finish_reason": "tool_calls" if calls else ended.reason,
            RATED: ended.record,
        }


def _chunk(index: int, delta: Json) -> Json:
    return {"choices": [{"index": index, "delta": delta, "finish_reason": None}]}


def _usage(chat: Chat, ended: Sequence[Finished]) -> Json:
    written = sum(len(choice.generated.tokens) for choice in ended if choice.generated)
    return {"prompt_tokens": len(chat.prompt), "completion_tokens": written, "total_tokens": len(chat.prompt) + written}
