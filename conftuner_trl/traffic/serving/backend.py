"""What the routes need from whatever runs the model."""

from collections.abc import AsyncGenerator
from typing import Protocol

from conftuner_trl.records import Record
from conftuner_trl.traffic.serving.dialects import Json
from conftuner_trl.traffic.serving.requests import Chat

# A finished choice holds its rated record under this key, until the route turns that into its `rating`.
RATED = "rated_record"


class Backend(Protocol):
    """What writes and rates replies. Its responses are OpenAI's, perhaps without `id`, `object`, `created`, `model`."""

    async def complete(self, chat: Chat) -> Json:
        """Answer a chat request with one whole completion, whose choices hold their rated records under `RATED`."""

    def stream(self, chat: Chat) -> AsyncGenerator[Json]:
        """Answer a chat request as a stream of completion chunks."""

    async def rate(self, record: Record) -> Record:
        """Rate a record that has a reply, and return it with its rating."""

    async def read_ahead(self, record: Record) -> bool:
        """Read an unfinished reply, if that shortens its later rating. Returns whether it does."""

    async def check_health(self) -> None:
        """Raise if requests can't be served."""

    async def close(self) -> None:
        """Stop, and free what is held."""
