"""Leave generation to an engine, and ask it for each finished reply's rating."""

from collections.abc import AsyncGenerator

from anyio import CapacityLimiter, to_thread

from conftuner_trl.data.conversations import as_sent
from conftuner_trl.hub.confident_model import ConfidentModel
from conftuner_trl.models.answering import with_completion
from conftuner_trl.records import Record
from conftuner_trl.traffic.serving.backend import RATED
from conftuner_trl.traffic.serving.deltas import StreamedChoice
from conftuner_trl.traffic.serving.dialects import Json
from conftuner_trl.traffic.serving.requests import Chat
from conftuner_trl.traffic.serving.served import ServedModel, UpstreamError, upstream_errors

_CHAT = "/v1/chat/completions"
_HEALTH_SECONDS, _RATING_THREADS = 5, 32


class Upstream:
    """A `Backend` that passes requests on, with the fields that we don't know."""

    def __init__(self, model: ConfidentModel, served: ServedModel) -> None:
        self.model, self.served = model, served
        self._raters = CapacityLimiter(_RATING_THREADS)  # their own, so that waiting ratings hold up nothing else

    async def complete(self, chat: Chat) -> Json:
        """See `Backend.complete`."""
        with upstream_errors():
            response: Json = await self.served.api.post_async(_CHAT, self._body(chat))
            for choice in response["choices"]:
                choice[RATED] = await self._rate_choice(chat, choice)
                _trim_logprobs(choice, chat)
        return response

    async def stream(self, chat: Chat) -> AsyncGenerator[Json]:
        """See `Backend.stream`. A choice's last chunk waits for its rating."""
        so_far: dict[int, StreamedChoice] = {}
        unfinished = chat.body.n or 1
        with upstream_errors():
            async with await self.served.api.post_async(_CHAT, self._body(chat), stream=True) as chunks:
                async for chunk in chunks:
                    for choice in chunk["choices"]:
                        whole = so_far.setdefault(choice["index"], StreamedChoice(choice["index"]))
                        whole.add(choice)
                        if choice.get("finish_reason"):
                            choice[RATED] = await self._rate_choice(chat, choice | whole.whole())
                            unfinished -= 1
                        _trim_logprobs(choice, chat)
                    yield chunk
        if unfinished > 0:
            raise UpstreamError("The upstream's stream ended before the reply did.")

    async def rate(self, record: Record) -> Record:
        """See `Backend.rate`."""
        (rated,) = await to_thread.run_sync(self.model.rater.rate, [record], limiter=self._raters)
        return self.model.with_abstention(rated)

    async def read_ahead(self, record: Record) -> bool:
        """Read nothing ahead, and return False: the engine manages its own cache."""
        return False

    async def check_health(self) -> None:
        """See `Backend.check_health`."""
        with upstream_errors():
            await to_thread.run_sync(lambda: self.served.api.get("/v1/models", timeout=_HEALTH_SECONDS))

    async def close(self) -> None:
        """See `Backend.close`."""
        await self.served.api.close()

    def _body(self, chat: Chat) -> Json:
        body = chat.body.model_dump(exclude_unset=True, exclude={"max_completion_tokens"})
        # Where the engine has no room for both, the client's stop texts win over ours, which come last.
        most = max(len(chat.stop) - len(self.model.prompt.stop), self.served.engine.most_stops or len(chat.stop))
        stop = chat.stop[:most]
        body |= {"max_tokens": chat.max_tokens, "stop": stop, "temperature": chat.body.temperature or 0}
        if self.model.prompt.from_application:  # llama.cpp refuses some of the empty fields that a client may echo
            body["messages"] = [
                {k: v for k, v in turn.items() if v is not None or k == "content"} for turn in body["messages"]
            ]
        else:
            body["messages"] = list(map(as_sent, self.served.encoder.fitted(self.model.prompt.messages(chat.record))))
        return self.served.chat_request(body, chat.prompt)

    async def _rate_choice(self, chat: Chat, choice: Json) -> Record:
        record = with_completion(chat.record, self.served.completion(choice), self.model.prompt, self.served.encoder)
        return await self.rate(record)


def _trim_logprobs(choice: Json, chat: Chat) -> None:
    """Drop the log-probabilities that were fetched for the rating, unless the client asked for them too."""
    if not chat.body.logprobs:
        choice["logprobs"] = None
