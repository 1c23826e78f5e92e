"""The one client for OpenAI-compatible APIs: a role's endpoint, or an engine that serves the tuned model."""

import os
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import openai


def is_openai(url: str) -> bool:
    """Whether the address is OpenAI's own, which alone gets the `OPENAI_*` settings."""
    return url.startswith("https://") and urlsplit(url).hostname == "api.openai.com"


class Api:
    """Sends JSON to the routes under `url`, with the `key` if there is one. Its errors are the `openai` client's."""

    def __init__(self, url: str, key: str, timeout: float, retries: int = 0) -> None:
        self._settings: dict[str, Any] = {"base_url": url, "api_key": "-", "max_retries": retries, "timeout": timeout}
        # The client takes these from the environment.
        ambient = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")]
        withheld = [] if is_openai(url) else filter(None, [*ambient, "OpenAI-Organization", "OpenAI-Project"])
        headers = dict.fromkeys(withheld, openai.omit) | {"Authorization": f"Bearer {key}" if key else openai.omit}
        self._options: Any = {"headers": headers}
        self._client = openai.OpenAI(**self._settings)

    def get(self, path: str, **options: Any) -> Any:
        """The JSON at a route."""
        return self._client.get(path, cast_to=object, options=self._options | options)

    def post(self, path: str, body: Any, cast_to: type = object) -> Any:
        """What a route answers with: plain JSON, or one of the `openai` client's types."""
        return self._client.post(path, body=body, cast_to=cast_to, options=self._options)

    @cached_property
    def _async_client(self) -> openai.AsyncOpenAI:
        return openai.AsyncOpenAI(**self._settings)

    async def post_async(self, path: str, body: Any, stream: bool = False) -> Any:
        """The JSON that a route answers with, or its `stream` of events. Cancelling this ends the request."""
        events = openai.AsyncStream[dict[str, Any]]
        return await self._async_client.post(
            path, body=body, cast_to=object, options=self._options, stream=stream, stream_cls=events
        )

    async def close(self) -> None:
        """Free the connections of `post_async`."""
        await self._async_client.close()
        del self._async_client  # another server may use this model, on another event loop
