"""Decide at once whether a reply can be rated in time, from how fast the last ones were."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# What a rating costs besides its conversation, in tokens.
_OVERHEAD_TOKENS = 32
# A speed that is older than this is measured again, even on a reply that it says would take too long.
_STALE_SECONDS = 60


class Overloaded(Exception):
    """The rating would not be ready in time."""


class Admission:
    """Keeps the work that is waiting for the rater within what it can do in `seconds`."""

    def __init__(self, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.seconds, self._clock = seconds, clock
        self._waiting = 0
        self._busy_seconds = self._tokens_done = 0.0
        self._unreported_seconds = 0.0  # of work on ratings that have not finished
        self._changed = self._measured = clock()

    def has_spare_time(self, tokens: int = 0) -> bool:
        """Whether nothing is waiting, and reading that many tokens would leave time for a rating that comes next."""
        return not self._waiting and self._seconds_for(tokens) <= self.seconds / 2

    @contextmanager
    def turn(self, tokens: int) -> Iterator[None]:
        """Count the block as the rating of that many tokens, or raise `Overloaded`."""
        tokens += _OVERHEAD_TOKENS
        self._count_time()
        needed = self._seconds_for(self._waiting + tokens)
        needed = max(needed, self._unreported_seconds if self._waiting else 0)  # the rater may have hung
        # The rater takes all that is waiting as one batch, so a reply may wait for its own batch and the one before.
        if self._waiting and needed > self.seconds / 2:
            raise Overloaded(f"The rater is too busy to rate this within {self.seconds:g} s.")
        if needed > self.seconds and self._changed - self._measured < _STALE_SECONDS:
            raise Overloaded(f"The rating would take over {self.seconds:g} s.")
        self._waiting += tokens
        try:
            yield
            self._count_time()
            # Older work fades by the time that has passed, and not by the rating, since a batch finishes at once.
            kept = math.exp(-self._unreported_seconds / self.seconds)
            self._busy_seconds = kept * self._busy_seconds + self._unreported_seconds
            self._tokens_done, self._unreported_seconds = kept * self._tokens_done + tokens, 0.0
            self._measured = self._changed
        finally:
            self._count_time()
            self._waiting -= tokens

    def _seconds_for(self, tokens: int) -> float:
        return tokens * self._busy_seconds / self._tokens_done if self._tokens_done else 0

    def _count_time(self) -> None:
        now = self._clock()
        self._unreported_seconds += now - self._changed if self._waiting else 0
        self._changed = now
