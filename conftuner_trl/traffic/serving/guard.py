"""What every request passes first: the key, the limits on its size and on the queue, and a watch on its client."""

import asyncio
import secrets
import time

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from conftuner_trl.traffic.serving.errors import ApiError
from conftuner_trl.traffic.serving.meters import Meters

# Where a caller's `Authorization` is for the writer, our key comes in this header.
KEY_HEADER = "x-conftuner-key"
_CLIENT_LEFT = 499


class Guard:
    """ASGI middleware. It leaves the body in `request.state.body`, and cancels the work of a client that has gone."""

    def __init__(
        self,
        app: ASGIApp,
        api_key: str,
        max_body_bytes: int,
        max_queue: int,
        max_upload_seconds: int = 10,
        meters: Meters | None = None,
    ) -> None:
        self.app, self.api_key, self.max_body_bytes, self.max_queue = app, api_key, max_body_bytes, max_queue
        self.max_upload_seconds, self.meters, self.in_progress = max_upload_seconds, meters or Meters(), 0

    async def __call__(self, scope: Scope, receive: Receive, pass_on: Send) -> None:
        """Handle one request."""
        if scope["type"] != "http" or scope["path"] == "/health":
            return await self.app(scope, receive, pass_on)
        request, started, statuses = Request(scope, receive), time.monotonic(), [_CLIENT_LEFT]

        async def send(message: Message) -> None:
            statuses.extend([message["status"]] if "status" in message else [])
            await pass_on(message)

        self.in_progress += 1  # an upload counts from its first byte
        try:
            self._check_key(request.headers)
            if self.in_progress > self.max_queue:
                message = f"The server has {self.max_queue} requests in progress. Try again."
                raise ApiError(429, message, code="queue_full")
            request.state.body = await self._read(request)
            await self._until_gone(scope, receive, send)
        except ApiError as error:
            await error.response()(scope, receive, send)
        except ClientDisconnect:
            pass
        finally:
            self.in_progress -= 1
            self.meters.request(scope["path"], statuses[-1], time.monotonic() - started)

    async def _until_gone(self, scope: Scope, receive: Receive, send: Send) -> None:
        # After the body, all that is left to receive is the news that the client has gone.
        work, gone = asyncio.ensure_future(self.app(scope, _never, send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            gone.cancel()

    def _check_key(self, headers: Headers) -> None:
        bare = headers.get(KEY_HEADER) or headers.get("api-key")  # the second is Azure's
        given = (f"Bearer {bare}" if bare else headers.get("authorization", "")).encode("latin-1")
        if self.api_key and not secrets.compare_digest(given, f"Bearer {self.api_key}".encode()):
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

    async def _read(self, request: Request) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(self.max_upload_seconds):
                async for part in request.stream():
                    body += part
                    if len(body) > self.max_body_bytes:
                        message = f"The request is over {self.max_body_bytes} bytes."
                        raise ApiError(413, message, code="request_too_large")
        except TimeoutError:
            raise ApiError(408, f"The request took over {self.max_upload_seconds} s to arrive.") from None
        return bytes(body)


async def _never() -> Message:
    return await asyncio.Future()
