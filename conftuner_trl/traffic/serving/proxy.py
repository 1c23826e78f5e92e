"""Pass each request on to another API, and add a rating to its reply. No failure of ours may cost the reply."""

import asyncio
import json
import re
import zlib
from collections.abc import AsyncIterator
from contextlib import suppress

import httpx2
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from conftuner_trl.traffic.serving.dialects import Json
from conftuner_trl.traffic.serving.errors import ApiError
from conftuner_trl.traffic.serving.events import EventSplitter, json_object, with_data
from conftuner_trl.traffic.serving.ratings import new_reply_id
from conftuner_trl.traffic.serving.settings import ServerSettings
from conftuner_trl.traffic.serving.streams import ChatStream, Exchange, ResponsesStream, Stream, choices_of
from conftuner_trl.traffic.serving.written import LoggedReplies

# The routes whose replies are rated. Azure has them under a deployment too.
_RATED = re.compile(r"(?:.*/)?(chat/completions|responses)/?")
# These describe one connection or one encoding of the body, and are set anew on each side.
_OF_ONE_HOP = {
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect", "host"),
    *("proxy-authorization", "proxy-authenticate", "content-length", "accept-encoding", "date", "server"),
}
_KEY_HEADERS = {"authorization", "api-key", "x-api-key"}
_CONNECT_SECONDS = 30
# How long a chunk that may be a reply's last is held, while it isn't known whether more will come.
_HOLD_SECONDS = 0.5


class Proxy:
    """Forwards requests to `settings.writer_url`, with the writer's key or else the caller's, and never `own_key`."""

    def __init__(self, settings: ServerSettings, own_key: str, replies: LoggedReplies) -> None:
        self.url, self.writer_key, self.own_key = settings.writer_url.rstrip("/"), settings.writer_key(), own_key
        self.max_body_bytes, self.replies = settings.max_body_bytes, replies
        # How long to wait for a reply is the caller's choice: its leaving cancels the request. A client with a cookie
        # jar would hand one caller's cookies to the next, so requests are built apart from it.
        self.client = httpx2.AsyncClient(
            timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS), limits=httpx2.Limits(max_connections=None)
        )

    async def forward(self, request: Request, path: str) -> Response:
        """The writer's response to a request for `/v1/path`, or for Azure's `/openai/path`."""
        if {".", ".."}.intersection(re.split(r"[/\\]", path)) or re.search(r"[?#%]", path):
            raise ApiError(404, "Not Found")
        is_azures = request.url.path.startswith("/openai/")
        base = self.url.removesuffix("/v1").removesuffix("/openai") + "/openai" if is_azures else self.url
        query = f"?{request.url.query}" if request.url.query else ""
        sent = httpx2.Request(
            request.method,
            f"{base}/{path}{query}",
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

        has_reply = request.method == "POST" and answer.is_success
        route = _RATED.fullmatch(path) if has_reply else None
        exchange = Exchange(self._asked(request), new_reply_id(), self.replies)
        response: Response
        if is_stream:
            stream = route and (ResponsesStream if route[1] == "responses" else ChatStream)(exchange)
            response = StreamingResponse(_passed_on(answer, stream or None), answer.status_code)
        else:
            rated = await _rated(exchange, content) if route else None
            response, route = Response(rated or content, answer.status_code), route if rated else None
        if route:
            response.headers["X-Reply-Id"] = exchange.reply_id
        elif has_reply:
            self.replies.ratings.meters.unrated(path)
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
        # Azure's client sends its key in a header of its own.
        is_azure = "api-key" in request.headers
        name, key = ("api-key", self.writer_key) if is_azure else ("authorization", f"Bearer {self.writer_key}")
        return headers + [(name.encode(), key.encode())] * bool(self.writer_key)

    def _asked(self, request: Request) -> Json:
        """The request's JSON, or an empty object if it can't be read."""
        body = request.state.body
        if request.headers.get("content-encoding", "").lower() in ("gzip", "deflate"):
            with suppress(zlib.error):  # the window's size asks zlib to take either header
                body = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, self.max_body_bytes)
        return json_object(body) or {}


async def _whole(answer: httpx2.Response) -> bytes:
    try:
        return await answer.aread()
    finally:
        await asyncio.shield(answer.aclose())


async def _rated(exchange: Exchange, content: bytes) -> bytes | None:
    """The response with its ratings, or None if it holds no reply."""
    response = json_object(content) or {}
    is_finished = "output" in response and response.get("status") not in ("queued", "in_progress")
    if not (choices := [response] if is_finished else choices_of(response)):
        return None
    response.setdefault("id", exchange.reply_id)
    ratings = await asyncio.gather(*(exchange.replies.rate(exchange.written(response, choice)) for choice in choices))
    for choice, added in zip(choices, ratings, strict=True):
        choice |= added
    return json.dumps(response).encode()


async def _passed_on(answer: httpx2.Response, stream: Stream | None) -> AsyncIterator[bytes]:
    """Each event as it came and as soon as it did, except that a reply's last waits for its rating."""
    parts, splitter, failure = answer.aiter_bytes(), EventSplitter(), None
    arriving = asyncio.ensure_future(anext(parts, None))
    try:
        while True:
            if stream:
                stream.read_ahead()
            if stream and stream.held and not (await asyncio.wait([arriving], timeout=_HOLD_SECONDS))[0]:
                yield b"".join(stream.release())
            try:
                part = await arriving
            except httpx2.HTTPError as error:
                failure = f"The writer's stream broke off: {type(error).__name__}."
                break
            # The last event may lack its blank line, which any chunk that we add needs before it.
            for event in splitter.add(b"\n\n" * bool(splitter.unfinished) if part is None else part):
                yield b"".join(stream.add(event)) if stream else event
                if stream and stream.is_over:
                    yield b"".join(await stream.finish())
                    stream = None
            if part is None:
                break
            arriving = asyncio.ensure_future(anext(parts, None))
        if stream:
            yield b"".join(await stream.finish(failure))
        if failure:
            yield with_data(b"", ApiError(502, failure).body())
    finally:
        if stream:
            stream.abandon()
        arriving.cancel()
        await asyncio.shield(answer.aclose())
