"""What becomes of each reply that the server gives: it is counted, logged, and kept for a while under its ids."""

import uuid
from collections import OrderedDict
from dataclasses import dataclass

from conftuner_trl.hub.confident_model import ConfidentModel, rating_of
from conftuner_trl.records import Record, updated
from conftuner_trl.traffic.serving.dialects import Json
from conftuner_trl.traffic.serving.errors import ApiError
from conftuner_trl.traffic.serving.meters import Meters
from conftuner_trl.traffic.serving.reply_log import AMBIGUOUS, ReplyLog

RECENT = 10_000


def new_reply_id() -> str:
    """An id of our own for a response. A writer's ids may repeat."""
    return f"reply-{uuid.uuid4().hex}"


@dataclass(frozen=True)
class ReplyName:
    """A response's `id`, our own for it, and the index of one of its choices."""

    id: str
    reply_id: str
    choice: int = 0


class Ratings:
    """The server's recent ratings. With no model, they are empty."""

    def __init__(self, model: ConfidentModel | None, meters: Meters, log: ReplyLog | None) -> None:
        self.model, self.meters, self.log = model, meters, log
        self._recent: OrderedDict[ReplyName, Json] = OrderedDict()
        self._names: dict[tuple[str, int], set[ReplyName]] = {}

    def give(self, name: ReplyName, record: Record) -> Json:
        """The keys that a choice gets for its record, which is rated or has a `rating_failure`."""
        rating = rating_of(updated({"confidence": None}, record)) if self.model else None
        failure = {"rating_failure": reason} if (reason := record.get("rating_failure")) else {}
        if rating:
            self.meters.rating(rating, has_failed=bool(failure))
        if self.log:
            identity = self.model and self.model.identity
            marks = {"reply_id": name.reply_id, "choice": name.choice or None, "logprobs_of": identity}
            self.meters.logged(self.log.write(name.id, updated(record, marks)))
        self._recent[name] = {**(rating or {}), **failure}
        for key in _keys(name):
            self._names.setdefault(key, set()).add(name)
        if len(self._recent) > RECENT:
            oldest, _ = self._recent.popitem(last=False)
            for key in _keys(oldest):
                self._names[key].discard(oldest)
                if not self._names[key]:
                    del self._names[key]
        return ({"rating": dict(rating)} if rating else {}) | {"reply_id": name.reply_id} | failure

    def check_is_unique(self, given: str, choice: int) -> None:
        """Refuse an id that several recent replies have."""
        if len(self._names.get((given, choice), ())) > 1:
            raise ApiError(409, AMBIGUOUS, "id", "ambiguous_id")

    def find(self, given: str, choice: int) -> Json:
        """A recent reply's rating, by its response's `id` or by our `reply_id`."""
        self.check_is_unique(given, choice)
        if (given, choice) not in self._names:
            raise ApiError(404, f"None of the last {RECENT:,} replies has that id.", "id", "not_found")
        return self._recent[next(iter(self._names[given, choice]))]


def _keys(name: ReplyName) -> set[tuple[str, int]]:
    return {(name.id, name.choice), (name.reply_id, name.choice)}
