"""Pass each request on to another API, and add a rating to its reply. No failure of ours may cost the reply."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any

import httpx2
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from conftuner_trl.models.dialects import Json
from conftuner_trl.serving.deltas import add_delta
from conftuner_trl.serving.errors import ApiError

# Gives the keys to add to a choice, from the request, the response's id and model, and that choice. It never raises.
Rate = Callable[[Json, Json, Json], Awaitable[Json]]
_CHAT = "chat/completions"
# These describe one connection or one encoding of the body, and are set anew on each side.
_OF_ONE_HOP = {
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect", "host"),
    *("proxy-authorization", "proxy-authenticate", "content-length", "accept-encoding", "date", "server"),
}
_KEY_HEADERS = {"authorization", "api-key", "x-api-key"}
_EVENT_END = re.compile(rb"\r\n\r\n|\n\n|\r\r")
_CONNECT_SECONDS = 30


class Proxy:
    """The writer at `url`, which gets `writer_key` or else each caller's own, and never `own_key`."""

    def __init__(self, url: str, writer_key: str, own_key: str, rate: Rate) -> None:
        self.url, self.writer_key, self.own_key, self.rate = url.rstrip("/"), writer_key, own_key, rate
        # How long to wait for a reply is the caller's choice: its leaving cancels the request. A client with a cookie
        # jar would hand one caller's cookies to the next, so requests are built apart from it.
        self.client = httpx2.AsyncClient(
            timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS), limits=httpx2.Limits(max_connections=None)
        )

    async def forward(self, request: Request, path: str) -> Response:
        """The writer's response to a request for `/v1/path`."""
        if {".", ".."}.intersection(re.split(r"[/\\]", path)) or re.search(r"[?#%]", path):
            raise ApiError(404, "Not Found")
        query = f"?{request.url.query}" if request.url.query else ""
        sent = httpx2.Request(
            request.method,
            f"{self.url}/{path}{query}",
            headers=self._headers(request),
            content=request.state.body,
            extensions={"timeout": self.client.timeout.as_dict()},
        )
        try:
            answer = await self.client.send(sent, stream=True)
            is_stream = answer.headers.get("content-type", "").startswith("text/event-stream")
            content = b"" if is_stream else await _whole(answer)
        except httpx2.HTTPError as error:  # its text may quote a header
            raise ApiError(502, f"The writer could not be reached: {type(error).__name__}.") from error
        asked = _object(request.state.body) if path == _CHAT and answer.is_success else None
        response: Response
        if is_stream:
            response = StreamingResponse(self._stream(answer, asked), answer.status_code)
        else:
            response = Response(await self._rated(asked, content) if asked else content, answer.status_code)
        passed = ((name.lower(), value) for name, value in answer.headers.raw)
        response.raw_headers += (pair for pair in passed if pair[0].decode() not in {*_OF_ONE_HOP, "content-encoding"})
        return response

    def _headers(self, request: Request) -> list[tuple[bytes, bytes]]:
        dropped = _OF_ONE_HOP | (_KEY_HEADERS if self.writer_key else set())
        headers = [
            (name, value)
            for name, value in request.headers.raw
            if name.decode() not in dropped and not (self.own_key and self.own_key.encode() in value.split())
        ]
        return headers + [(b"authorization", f"Bearer {self.writer_key}".encode())] * bool(self.writer_key)

    async def _rated(self, asked: Json, content: bytes) -> bytes:
        if not (completion := _object(content)) or not (choices := _choices(completion)):
            return content
        for choice, added in zip(
            choices, await asyncio.gather(*(self.rate(asked, completion, c) for c in choices)), strict=True
        ):
            choice |= added
        return json.dumps(completion).encode()

    async def _stream(self, answer: httpx2.Response, asked: Json | None) -> AsyncIterator[bytes]:
        """Each event as it came and as soon as it did, except that a choice's last waits for its rating."""
        so_far: dict[Any, Json] = {}
        waiting = b""
        try:
            async for part in answer.aiter_bytes():
                waiting += part
                while end := _EVENT_END.search(waiting):
                    event, waiting = waiting[: end.end()], waiting[end.end() :]
                    yield await self._rated_event(asked, event, so_far) if asked else event
            yield waiting
        except httpx2.HTTPError as error:
            broken = ApiError(502, f"The writer's stream broke off: {type(error).__name__}.")
            yield f"data: {json.dumps(broken.body())}\n\n".encode()
        finally:
            await asyncio.shield(answer.aclose())

    async def _rated_event(self, asked: Json, event: bytes, so_far: dict[Any, Json]) -> bytes:
        lines = event.splitlines()
        chunk = _object(b"\n".join(line[5:] for line in lines if line.startswith(b"data:"))) or {}
        finished = False
        for choice in _choices(chunk):
            whole = so_far.setdefault(str(choice.get("index", 0)), {"message": {"role": "assistant"}})
            try:
                add_delta(whole, choice)
            except (LookupError, TypeError, AttributeError):
                whole["message"] = None  # the reply is then not known, and so is not rated
            if choice.get("finish_reason") and "finish_reason" not in whole:
                whole |= {"index": choice.get("index", 0), "finish_reason": choice["finish_reason"]}
                choice |= await self.rate(asked, chunk, whole)
                finished = True
        others = [line for line in lines if line and not line.startswith(b"data:")]
        return b"\n".join([*others, b"data: " + json.dumps(chunk).encode(), b"\n"]) if finished else event


async def _whole(answer: httpx2.Response) -> bytes:
    try:
        return await answer.aread()
    finally:
        await asyncio.shield(answer.aclose())


def _object(content: bytes) -> Json | None:
    with suppress(ValueError, RecursionError):
        return value if isinstance(value := json.loads(content), dict) else None
    return None


def _choices(response: Json) -> list[Json]:
    choices = response.get("choices")
    return [choice for choice in choices if isinstance(choice, dict)] if isinstance(choices, list) else []
