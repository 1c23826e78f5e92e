"""The thread that owns the embedded model. It writes all waiting replies in one batch, and rates each as it ends."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import count

from conftuner_trl.engine.decoding import Continuation, ContinuousBatch, decode_padded
from conftuner_trl.engine.layout_trial import enable_layouts
from conftuner_trl.engine.sampling import RowSamplers, Sampler
from conftuner_trl.hub.confident_model import ConfidentModel
from conftuner_trl.models.answering import with_completion
from conftuner_trl.models.chat import Completion
from conftuner_trl.prompting.encoding import stop_tokens
from conftuner_trl.records import Record

# A live batch makes room for this many more tokens at a time.
_GROWTH = 64


@dataclass(frozen=True)
class Finished:
    """A rated `record`. For a reply that was written here, also why it ended and what was generated."""

    record: Record
    reason: str = "stop"
    generated: Continuation | None = None


@dataclass(eq=False)
class Job:
    """A reply to write and rate, or without a `prompt` one to rate.

    Attributes:
        record: the conversation.
        send: is given each new piece of text, and then a `Finished` or an exception.
        prompt: the conversation as tokens.
        max_tokens: the longest reply.
        stop: texts that end the reply.
        sampler: by default, decoding is greedy.
        is_partial: whether the reply is another model's and will go on, so that it is only read ahead.
        cancelled: set once nobody waits for the result.
        sent: how many characters have been sent.
    """

    record: Record
    send: Callable[[str | Finished | Exception], None]
    prompt: Sequence[int] = ()
    max_tokens: int = 0
    stop: Sequence[str] = ()
    sampler: Sampler | None = None
    is_partial: bool = False
    cancelled: bool = False
    sent: int = 0


class Worker(threading.Thread):
    """Does the jobs that are put into `inbox`, until it is given None. Making one loads the weights."""

    def __init__(self, model: ConfidentModel, batch_size: int) -> None:
        super().__init__(daemon=True)
        self.model, self.local, self.batch_size = model, model.local, batch_size
        self.rater = replace(model.rater, states_level=True)
        self.inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._end_tokens = stop_tokens(self.local.encoder.tokenizer, self.local.model)
        self._is_packed, self._numbers, self._closed = enable_layouts(self.local.model), count(), False
        self.reads_ahead = self._is_packed and model.spec.parts == "sentences"
        self._writing: dict[int, Job] = {}
        self._to_rate: list[tuple[Job, Finished]] = []
        self._samplers = RowSamplers()
        self._batch: LiveBatch | None = None

    def run(self) -> None:
        """Write until some reply has ended, rate what has, and so on. A failure fails the jobs that it touched."""
        while not self._closed:
            self._take(wait=not self._writing)
            try:
                with self.local.model.disable_adapter() if self.local.activated else nullcontext():
                    while self._writing:
                        self._step() if self._is_packed else self._write_padded()
                        self._take(wait=False)
                        if self._to_rate or self._closed:
                            break
            except Exception as error:
                for number in list(self._writing):
                    self._drop(number).send(error)
                self._batch = None
            self._rate()

    def _take(self, wait: bool) -> None:
        while wait or not self.inbox.empty():
            job, wait = self.inbox.get(), False
            if job is None:
                self._closed = True
            elif job.prompt:
                self._writing[number := next(self._numbers)] = job
                self._samplers.update({number: job.sampler} if job.sampler else {})
            elif job.is_partial:
                self._read_ahead(job)
            else:
                self._to_rate.append((job, Finished(job.record)))

    def _read_ahead(self, job: Job) -> None:
        try:
            self.local.read_ahead(self.rater.encode(job.record), self.rater.levels)
            job.send(Finished(job.record))
        except Exception as error:
            job.send(error)

    def _step(self) -> None:
        """One pass of the model, for all the replies that are being written."""
        store = self.local.reuse.store
        batch = self._batch = self._batch or LiveBatch(self.local.model, [], self.batch_size, 0, self._samplers, store)
        known = {row.output.index for row in (*batch.waiting, *batch.active)}
        for number, job in list(self._writing.items()):
            if job.cancelled:
                self._drop(number)
            elif number not in known:
                batch.add(number, job.prompt, job.max_tokens)
        batch.remove(known - self._writing.keys())
        if self._writing:
            batch.remove({row.index for row in batch.advance() if self._report(row)})

    def _write_padded(self) -> None:
        """Whole replies through transformers' `generate`, for an architecture that can't be packed."""
        for number in [number for number, job in self._writing.items() if job.cancelled]:
            self._drop(number)
        if not (numbers := list(self._writing)[: self.batch_size]):
            return
        jobs = [self._writing[number] for number in numbers]
        samplers = RowSamplers({i: job.sampler for i, job in enumerate(jobs) if job.sampler})
        prompts, limit = [job.prompt for job in jobs], max(job.max_tokens for job in jobs)
        for row in decode_padded(self.local.model, prompts, self._end_tokens, limit, len(jobs), sampler=samplers):
            for end in range(1, len(row.tokens) + 1):
                if self._report(Continuation(numbers[row.index], row.tokens[:end], row.logprobs[:end])):
                    break

    def _report(self, row: Continuation) -> bool:
        """Send a reply's new text. Returns whether the reply has ended, and is now waiting to be rated."""
        job, encoder = self._writing[row.index], self.local.encoder
        text = encoder.decode(row.tokens)
        stops = [text.index(stop) for stop in job.stop if stop in text]
        has_stopped = bool(stops) or row.tokens[-1] in self._end_tokens
        has_ended = has_stopped or len(row.tokens) == job.max_tokens
        text = text[: min(stops, default=None)] if has_ended else _settled(text, job.stop)
        if len(text) > job.sent:
            job.send(text[job.sent :])
            job.sent = len(text)
        if has_ended:
            completion = Completion.written(text, row.tokens, row.logprobs, not has_stopped)
            record = with_completion(job.record, completion, self.model.prompt, encoder)
            self._to_rate.append((self._drop(row.index), Finished(record, "stop" if has_stopped else "length", row)))
        return has_ended

    def _drop(self, number: int) -> Job:
        self._samplers.pop(number, None)
        return self._writing.pop(number)

    def _rate(self) -> None:
        waiting, self._to_rate = [pair for pair in self._to_rate if not pair[0].cancelled], []
        try:
            for (job, done), rated in zip(waiting, self.rater.rate([done.record for _, done in waiting]), strict=True):
                job.send(replace(done, record=self.model.with_abstention(rated)))
        except Exception as error:
            for job, _ in waiting:
                job.send(error)
        if self.local.reuse.frozen:
            self.local.reuse.frozen.clear()


def _settled(text: str, stops: Sequence[str]) -> str:
    """The text without an ending that may yet change: half of a character, or the start of a stop text."""
    text = text.rstrip("\ufffd")
    begun = (n for stop in stops for n in range(1, min(len(stop), len(text) + 1)) if text.endswith(stop[:n]))
    return text[: len(text) - max(begun, default=0)]


class LiveBatch(ContinuousBatch):
    """For rows that arrive one by one. The cache is sized by the tokens that they have, and not by their limits."""

    def add(self, index: int, prompt: Sequence[int], max_new_tokens: int) -> None:
        """Queue a prompt for the next step, with room for at most `_GROWTH` new tokens at first."""
        super().add(index, prompt, min(max_new_tokens, _GROWTH))

    def advance(self, passes: int = 1) -> list[Continuation]:
        """See `ContinuousBatch.advance`."""
        if self.active and max(self.cache.lengths) == self.cache.width:
            width = self.cache.width + _GROWTH
            self.cache.resize(max(len(self.active), min(self.cache.slots, self.cached_tokens // width)), width)
        return super().advance(passes)

    def _admits(self) -> bool:
        needed = max(max(self.cache.lengths, default=0) + 1, self.waiting[0].width)
        width = self.cache.width if needed <= self.cache.width <= 2 * needed else needed
        most = min(self.batch_size, self.cached_tokens // width)
        if self.active and len(self.active) >= most:
            return False
        wanted = len(self.active) + len(self.waiting)
        # Cache slots are doubled, so that the cache is seldom copied.
        slots = self.cache.slots if wanted <= self.cache.slots else 2 * wanted
        self.cache.resize(max(1, min(slots, most)), width)
        return True

    def remove(self, indices: Collection[int]) -> None:
        """Drop these rows, even if they are still waiting."""
        self.waiting = deque(row for row in self.waiting if row.output.index not in indices)
        super().remove(indices)
