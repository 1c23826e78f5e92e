"""Follow a writer's stream, so that each reply in it is rated whole, while its events pass on as they came."""

import asyncio
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace

from conftuner_trl.traffic.serving.deltas import StreamedChoice
from conftuner_trl.traffic.serving.dialects import Json
from conftuner_trl.traffic.serving.events import data_of, json_object, with_data
from conftuner_trl.traffic.serving.ratings import ReplyName
from conftuner_trl.traffic.serving.written import LoggedReplies, Progress, Written

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_SENTENCE_END = re.compile(r"[.!?。！？؟।\n]")


@dataclass(frozen=True)
class Exchange:
    """One proxied request, our id for its response, what rates its replies, and how far the first is read ahead."""

    request: Json
    reply_id: str
    replies: LoggedReplies
    progress: Progress = field(default_factory=Progress)

    def written(self, response: Json, choice: Json, failure: str | None = None) -> Written:
        """One `choice` of the writer's response as a `Written`, ready to be rated."""
        index = choice["index"] if isinstance(choice.get("index"), int) else 0
        name = ReplyName(str(response.get("id") or self.reply_id), self.reply_id, index)
        progress = Progress() if index else self.progress
        return Written(name, self.request, choice, response.get("model"), failure, progress)


def choices_of(response: Json) -> list[Json]:
    """The choices of a chat completion, or of one of its chunks."""
    choices = response.get("choices")
    return [choice for choice in choices if isinstance(choice, dict)] if isinstance(choices, list) else []


class Stream(ABC):
    """One response's events. Those that may be a reply's last are `held`, to carry its rating.

    Attributes:
        held: the events that are kept back until the rating is ready.
        is_over: whether the writer has said that no more will come.
    """

    def __init__(self, exchange: Exchange) -> None:
        self.exchange, self.is_over = exchange, False
        self.held: list[bytes] = []
        self._failure: str | None = None
        self._is_logged, self._is_worth_reading = False, True

    @abstractmethod
    def add(self, event: bytes) -> list[bytes]:
        """Take in an event, and give those that may pass on now."""

    @abstractmethod
    def _replies(self) -> list[Written]:
        """The replies as far as they have come."""

    @abstractmethod
    def _with_ratings(self, ratings: list[Json]) -> list[bytes]:
        """The held events, with the keys that each of `_replies` gets."""

    def read_ahead(self) -> None:
        """Have the rater read the prompt while the writer writes, and then each sentence that seems to have ended."""
        if self._is_worth_reading and not self.held:
            self._is_worth_reading = not self.exchange.replies.read_ahead(self._so_far)

    def _so_far(self) -> Written:
        unstarted = self.exchange.written({}, {"message": {"role": "assistant", "content": ""}})
        return next(iter(self._replies()), unstarted)

    def _saw(self, text: object) -> None:
        self._is_worth_reading |= isinstance(text, str) and bool(_SENTENCE_END.search(text))

    def release(self) -> list[bytes]:
        """The held events, as they came."""
        held, self.held = self.held, []
        return held

    async def finish(self, failure: str | None = None) -> list[bytes]:
        """Rate and log the replies, and give the last events."""
        self._is_logged = True
        replies = [replace(reply, failure=failure or self._failure or reply.failure) for reply in self._replies()]
        return self._with_ratings(list(await asyncio.gather(*map(self.exchange.replies.rate, replies))))

    def abandon(self) -> None:
        """Log what a client that left had been sent."""
        for reply in () if self._is_logged else self._replies():
            self.exchange.replies.fail(reply, "The client left before the reply had ended.", is_unratable=True)


class ChatStream(Stream):
    """A chat completion's stream. Replies end only with it, as `finish_reason` may be on every chunk or on none."""

    def __init__(self, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._choices: dict[str, StreamedChoice] = {}
        self._heading: Json = {}
        self._ending: set[str] = set()  # the choices that a held event ends

    def add(self, event: bytes) -> list[bytes]:
        """See `Stream.add`."""
        chunk = json_object(data := data_of(event)) or {}
        self.is_over = data == b"[DONE]"
        if chunk.get("error"):
            self._failure, self.is_over = "The writer's stream ended with an error.", True
        self._heading |= {key: chunk[key] for key in ("id", "object", "created", "model") if chunk.get(key)}
        choices = {_place(choice): choice for choice in choices_of(chunk)}
        passed = self.release() if self._ending.intersection(choices) else []
        for choice in choices_of(chunk):
            self._choices.setdefault(_place(choice), StreamedChoice(choice.get("index") or 0)).add(choice)
            self._saw(isinstance(delta := choice.get("delta"), dict) and delta.get("content"))
        ends = {place for place, choice in choices.items() if choice.get("finish_reason")}
        self._ending |= ends
        if ends or self.is_over or (self.held and data and not choices):
            self.held.append(event)
            return passed
        return [*passed, event]

    def release(self) -> list[bytes]:
        """See `Stream.release`."""
        self._ending.clear()
        return super().release()

    def _replies(self) -> list[Written]:
        return [self.exchange.written(self._heading, choice.whole()) for choice in self._choices.values()]

    def _with_ratings(self, ratings: list[Json]) -> list[bytes]:
        waiting, events = dict(zip(self._choices, ratings, strict=True)), []
        for event in self.release():
            chunk = json_object(data_of(event)) or {}
            ended = [one for one in choices_of(chunk) if one.get("finish_reason") and _place(one) in waiting]
            for choice in ended:
                choice |= waiting.pop(_place(choice), {})
            events.append(with_data(event, chunk) if ended else event)
        # A choice that no held chunk ends gets an empty one for its rating.
        empty: list[Json] = [
            {"index": self._choices[at].index, "delta": {}, "finish_reason": None} | waiting[at] for at in waiting
        ]
        return [with_data(b"", self._heading | {"choices": empty})] * bool(empty) + events


def _place(choice: Json) -> str:
    return str(choice.get("index") or 0)


class ResponsesStream(Stream):
    """A stream of the Responses API, whose last event holds the whole response and gets the rating."""

    def __init__(self, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._response: Json = {}
        self._text: list[str] = []
        self._last: Json | None = None

    def add(self, event: bytes) -> list[bytes]:
        """See `Stream.add`."""
        found = json_object(data_of(event)) or {}
        if isinstance(found.get("response"), dict):
            self._response = found["response"]
        if found.get("type") == "response.output_text.delta":
            self._text.append(str(found.get("delta") or ""))
            self._saw(self._text[-1])
        if found.get("type") not in _LAST_EVENTS or not isinstance(found.get("response"), dict):
            return [event]
        self._last, self.is_over, self.held = found, True, [event]
        return []

    def _replies(self) -> list[Written]:
        if self._last and self._response.get("output"):
            return [self.exchange.written(self._response, self._response)]
        message = {"role": "assistant", "content": "".join(self._text)}
        so_far = {"message": message, "status": self._response.get("status")}
        failure = None if self._last else "The writer's stream ended before its response did."
        return [self.exchange.written(self._response, so_far, failure)] if self._response or self._text else []

    def _with_ratings(self, ratings: list[Json]) -> list[bytes]:
        if not self._last:
            return []
        return [with_data(self.release()[0], self._last | {"response": self._response | ratings[0]})]
