"""Rate and log the replies that another API wrote. Each ends up in the log, with its rating or why it has none."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from starlette.concurrency import run_in_threadpool

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.records import Record, updated
from conftuner_trl.traffic.serving.admission import Admission, Overloaded
from conftuner_trl.traffic.serving.backend import Backend
from conftuner_trl.traffic.serving.dialects import Json
from conftuner_trl.traffic.serving.errors import ApiError
from conftuner_trl.traffic.serving.ratings import Ratings, ReplyName
from conftuner_trl.traffic.serving.requests import RequestReader, as_logged, read_exchange

_FAILED_ENDINGS = ("error", "content_filter", "abort", "failed", "cancelled")
# With these, the writer saw more than the request holds.
_UNSEEN_INPUT = ("previous_response_id", "conversation", "prompt", "data_sources")
_WARM_UP = ("The shop opens at nine and shuts at five. ", "A ticket costs twelve euros on a weekday. ")


@dataclass
class Progress:
    """How many tokens of a conversation and its reply the rater has read ahead."""

    tokens: int = 0


@dataclass(frozen=True)
class Written:
    """One reply of the writer's.

    Attributes:
        name: its ids.
        request: what it answers. Empty if that could not be read.
        choice: the reply, as a choice of a chat completion or as a whole response of the Responses API.
        model: the writer's name for itself.
        failure: why it can't be rated, if that is known already.
        progress: what its rating needn't read again.
    """

    name: ReplyName
    request: Json
    choice: Json
    model: str | None = None
    failure: str | None = None
    progress: Progress = field(default_factory=Progress)


@dataclass
class LoggedReplies:
    """Logs each reply, and gives its keys for the client. It never raises, since no fault of ours may cost a reply."""

    ratings: Ratings

    async def warm_up(self) -> None:
        """Get ready for the first reply."""

    def read_ahead(self, so_far: Callable[[], Written]) -> bool:
        """Start to read a reply that is still being written, if there is time for that. Returns whether there is."""
        return False

    async def rate(self, written: Written) -> Json:
        """Log a reply, and return its keys for the client: `reply_id`, any `rating_failure`, and any `rating`."""
        if failure := _failure_of(written):
            return self.fail(written, failure, is_unratable=True)
        try:
            return await self._give(written)
        except ConfTunerError as error:
            return self.fail(written, str(error), is_unratable=True)

    async def _give(self, written: Written) -> Json:
        record = read_exchange(written.request, written.choice)
        return self.ratings.give(written.name, updated(record, {"model": written.model}))

    def fail(self, written: Written, reason: str, is_unratable: bool = False) -> Json:
        """Log a reply as unrated, and return its keys. One that `is_unratable` could not be rated later either."""
        marks = {"model": written.model, "rating_failure": reason, "unratable": is_unratable or None}
        record, model = updated(as_logged(written.request, written.choice), marks), self.ratings.model
        return self.ratings.give(written.name, model.with_abstention(record) if model else record)


@dataclass
class RatedReplies(LoggedReplies):
    """Rates each of the writer's replies before logging it, if that takes no more than `seconds`."""

    backend: Backend
    reader: RequestReader
    seconds: int
    admission: Admission = field(init=False)
    _reading: asyncio.Task[None] | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.admission = Admission(self.seconds)

    async def warm_up(self) -> None:
        """Rate a made-up reply twice: for what a first call costs, and then for the rater's speed."""
        with suppress(Exception):  # replies pass even while they can't be rated
            for sentence, admission in zip(_WARM_UP, (Admission(self.seconds), self.admission), strict=True):
                asked = {"messages": [{"role": "user", "content": sentence * 12}]}
                reply = {"message": {"role": "assistant", "content": sentence}}
                await self._rated(*self.reader.written(asked, reply), admission)

    def read_ahead(self, so_far: Callable[[], Written]) -> bool:
        """Start reading an unfinished reply, unless another is being read or rated. Returns whether it started."""
        if is_free := self.admission.has_spare_time() and (not self._reading or self._reading.done()):
            self._reading = asyncio.create_task(self._read(so_far()))
        return is_free

    async def _read(self, written: Written) -> None:
        with suppress(Exception):  # whatever is wrong, the rating will meet it too, and report it
            record, tokens = await run_in_threadpool(self.reader.written, written.request, written.choice)
            has_time = self.admission.has_spare_time(tokens - written.progress.tokens)
            if has_time and await self.backend.read_ahead(record):
                written.progress.tokens = tokens

    async def _give(self, written: Written) -> Json:
        record = None
        try:
            with self.ratings.meters.rating_seconds.time():
                record, tokens = await run_in_threadpool(self.reader.written, written.request, written.choice)
                rated = await self._rated(record, max(0, tokens - written.progress.tokens), self.admission)
        except asyncio.CancelledError:
            self.fail(written, "The client left before the rating was ready.")
            raise
        except TimeoutError:
            return self.fail(written, f"The rating took over {self.seconds} s.")
        except Exception as error:
            reason = str(error if isinstance(error, Overloaded) else ApiError.of(error))
            return self.fail(written, reason, is_unratable=record is None)
        return self.ratings.give(written.name, updated(rated, {"model": written.model}))

    async def _rated(self, record: Record, tokens: int, admission: Admission) -> Record:
        with admission.turn(tokens):
            async with asyncio.timeout(self.seconds):
                return await self.backend.rate(record)


def _failure_of(written: Written) -> str | None:
    if written.failure:
        return written.failure
    if not written.request:
        return "The request is not JSON, or is compressed in a way that can't be read."
    details = written.choice.get("incomplete_details")
    reason = isinstance(details, dict) and details.get("reason")
    endings = written.choice.get("finish_reason"), written.choice.get("status"), reason
    if failed := [ending for ending in endings if ending in _FAILED_ENDINGS]:
        return f"The writer's reply ended with {failed[0]}."
    unseen = [key for key in _UNSEEN_INPUT if written.request.get(key)]
    return f"The request has {unseen[0]}, so it doesn't hold all that the writer saw." if unseen else None
