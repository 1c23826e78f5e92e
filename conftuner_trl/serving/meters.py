"""What `/metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from conftuner_trl.workflows.ask import Rating

_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_ROUTES = ("/v1/chat/completions", "/v1/rate", "/v1/feedback", "/v1/models", "/metrics")


class Meters:
    """One server's counts. No label holds anything that a client chose."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self._requests = Counter("conftuner_requests", "Requests.", ["route", "status"], registry=registry)
        self._failures = Counter("conftuner_failures", "Failed requests, and ratings.", ["kind"], registry=registry)
        self._seconds = Histogram(
            "conftuner_request_seconds", "A request's latency.", ["route"], buckets=_SECONDS, registry=registry
        )
        self.rating_seconds = Histogram(
            "conftuner_rating_seconds", "What a rating adds to a writer's reply.", buckets=_SECONDS, registry=registry
        )
        tenths = [tenth / 10 for tenth in range(1, 11)]
        self._ratings = Histogram("conftuner_rating", "Ratings.", ["score"], buckets=tenths, registry=registry)
        self._abstained = Counter("conftuner_abstained", "Replies below the threshold.", registry=registry)
        self._share = Gauge("conftuner_abstained_share", "Their share of those rated so far.", registry=registry)
        self._rated = self._below = 0
        for kind in ("request", "rating"):
            self._failures.labels(kind)

    def request(self, path: str, status: int, seconds: float) -> None:
        """Count a request that has ended."""
        route = path if path in _ROUTES else "/v1/ratings" if path.startswith("/v1/ratings/") else "other"
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)
        self._failures.labels("request").inc(status >= 400)

    def rating(self, rating: Rating | None) -> None:
        """Count a rating, or with None one that failed."""
        if rating is None:
            return self._failures.labels("rating").inc()
        for score, value in (("confidence", rating["confidence"]), ("calibrated", rating["calibrated"])):
            if value is not None:
                self._ratings.labels(score).observe(value)
        self._rated, self._below = self._rated + 1, self._below + rating["abstained"]
        self._abstained.inc(rating["abstained"])
        self._share.set(self._below / self._rated)
