"""What `/metrics` reports."""

import logging
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from conftuner_trl.hub.confident_model import Rating

_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
logger = logging.getLogger(__name__)
_UNRATED_ROUTES = ("completions", "responses", "messages", "embeddings")
_ROUTES = ("/v1/chat/completions", "/v1/responses", "/v1/rate", "/v1/feedback", "/v1/models", "/metrics")


class Meters:
    """One server's Prometheus metrics. No metric's label holds anything that a client chose."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        counter, histogram = partial(Counter, registry=registry), partial(Histogram, registry=registry)
        self._requests = counter("conftuner_requests", "Requests.", ["route", "status"])
        self._failures = counter("conftuner_failures", "Failures of each kind.", ["kind"])
        self._seconds = histogram("conftuner_request_seconds", "A request's latency.", ["route"], buckets=_SECONDS)
        self.rating_seconds = histogram(
            "conftuner_rating_seconds", "What a rating adds to a writer's reply.", buckets=_SECONDS
        )
        tenths = [tenth / 10 for tenth in range(1, 11)]
        self._ratings = histogram("conftuner_rating", "Ratings.", ["score"], buckets=tenths)
        self._abstained = counter("conftuner_abstained", "Replies that are not accepted.")
        self._share = Gauge("conftuner_abstained_share", "Their share of all so far.", registry=registry)
        self._unrated = counter("conftuner_unrated", "Requests by routes that aren't rated.", ["route"])
        self._out_of_range = counter("conftuner_out_of_range", "Replies unlike any fitted on.")
        self._rated = self._below = 0
        self._told: set[str] = set()
        for kind in ("request", "rating", "log"):
            self._failures.labels(kind)

    def request(self, path: str, status: int, seconds: float) -> None:
        """Count a request that has ended."""
        route = path if path in _ROUTES else "/v1/ratings" if path.startswith("/v1/ratings/") else "other"
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)
        self._failures.labels("request").inc(status >= 400)

    def unrated(self, route: str) -> None:
        """Count a request that went to the writer by a route whose replies aren't rated, and say so the first time."""
        route = next((known for known in _UNRATED_ROUTES if route.endswith(known)), "other")
        self._unrated.labels(route).inc()
        if route not in self._told:
            self._told.add(route)
            logger.warning(f"Warning: requests to the writer's route '{route}' pass unrated and unlogged.")

    def logged(self, is_written: bool) -> None:
        """Count a reply that the log could not take."""
        self._failures.labels("log").inc(not is_written)

    def rating(self, rating: Rating, has_failed: bool) -> None:
        """Count a reply's rating."""
        self._failures.labels("rating").inc(has_failed)
        self._out_of_range.inc(rating.get("out_of_range", False))
        for score, value in (("confidence", rating["confidence"]), ("calibrated", rating["calibrated"])):
            if value is not None:
                self._ratings.labels(score).observe(value)
        self._rated, self._below = self._rated + 1, self._below + rating["abstained"]
        self._abstained.inc(rating["abstained"])
        self._share.set(self._below / self._rated)
