"""What the routes need from whatever runs the model."""

from collections.abc import AsyncGenerator
from typing import Protocol

from conftuner_trl.records import Record
from conftuner_trl.traffic.serving.dialects import Json
from conftuner_trl.traffic.serving.requests import Chat

# A finished choice holds its rated record under this key, until the route turns that into its `rating`.
RATED = "rated_record"


class Backend(Protocol):
    """Its responses are OpenAI's, and may leave out `id`, `object`, `created` and `model`."""

    async def complete(self, chat: Chat) -> Json:
        """The whole completion."""

    def stream(self, chat: Chat) -> AsyncGenerator[Json]:
        """The completion's chunks."""

    async def rate(self, record: Record) -> Record:
        """The record with its rating."""

    async def read_ahead(self, record: Record) -> bool:
        """Read a reply that will go on, if that shortens its rating. Returns whether it does."""

    async def check_health(self) -> None:
        """Raise if requests can't be served."""

    async def close(self) -> None:
        """Stop, and free what is held."""
