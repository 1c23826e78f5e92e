"""What becomes of each rating that the server gives: it is counted, logged, and kept for a while under its id."""

from collections import OrderedDict

from conftuner_trl.models.dialects import Json
from conftuner_trl.records import Record, updated
from conftuner_trl.serving.errors import ApiError
from conftuner_trl.serving.meters import Meters
from conftuner_trl.serving.reply_log import ReplyLog
from conftuner_trl.workflows.ask import ConfidentModel, rating_of

RECENT = 10_000


class Ratings:
    """The server's recent ratings, by a response's id and a choice's index."""

    def __init__(self, model: ConfidentModel, meters: Meters, log: ReplyLog | None) -> None:
        self.model, self.meters, self.log = model, meters, log
        self._recent: OrderedDict[tuple[str, int], Json] = OrderedDict()

    def give(self, response_id: str, choice: int, record: Record) -> Json:
        """The rating of a rated record."""
        rating = rating_of(record)
        self.meters.rating(rating)
        if self.log:
            self.log.write(response_id, updated(record, {"logprobs_of": self.model.identity, "choice": choice or None}))
        return self._keep(response_id, choice, dict(rating))

    def fail(self, response_id: str, choice: int, reason: str) -> None:
        """Note that a reply went on without a rating."""
        self.meters.rating(None)
        unrated = {"confidence": None, "calibrated": None, "abstained": self.model.threshold is not None}
        self._keep(response_id, choice, unrated | {"rating_failure": reason})

    def find(self, response_id: str, choice: int) -> Json:
        """A recent rating."""
        if (response_id, choice) not in self._recent:
            raise ApiError(404, f"None of the last {RECENT:,} replies has that id.", "id", "not_found")
        return self._recent[response_id, choice]

    def _keep(self, response_id: str, choice: int, rating: Json) -> Json:
        self._recent.pop((response_id, choice), None)
        self._recent[response_id, choice] = rating
        if len(self._recent) > RECENT:
            self._recent.popitem(last=False)
        return rating
