"""The routes, and the command that serves them."""

import ipaddress
import json
import logging
import os
import socket
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response, StreamingResponse

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.models.dialects import Json
from conftuner_trl.records import Record
from conftuner_trl.serving.backend import RATED, Backend
from conftuner_trl.serving.embedded import Embedded
from conftuner_trl.serving.errors import ApiError
from conftuner_trl.serving.guard import Guard
from conftuner_trl.serving.reply_log import ReplyLog
from conftuner_trl.serving.requests import RequestReader
from conftuner_trl.serving.settings import KEY_VARIABLE, ServerSettings
from conftuner_trl.serving.upstream import Upstream
from conftuner_trl.workflows.ask import ConfidentModel, rating_of

logger = logging.getLogger(__name__)


def serve(model: ConfidentModel, settings: ServerSettings, log: ReplyLog | None = None) -> None:
    """Serve until interrupted."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:  # before the weights are loaded, which may take minutes
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        raise ConfTunerError(f"Could not listen on {settings.host}, port {settings.port}: {error.strerror}.") from error
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            logger.warning(f"Warning: anyone who can reach {settings.host} can use the model. Set {KEY_VARIABLE}.")
        app = build_app(model, settings, key, log)
        host = f"[{settings.host}]" if family == socket.AF_INET6 else settings.host
        logger.info(f"Serving {model.name} at http://{host}:{settings.port}/v1")
        # The access log is off, since a client may put a key or a prompt into a URL.
        uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False)).run([listener])


def build_app(
    model: ConfidentModel, settings: ServerSettings, api_key: str = "", log: ReplyLog | None = None
) -> FastAPI:
    """The application, with the model loaded unless it has an upstream."""
    backend: Backend = Upstream(model, model.served) if model.served else Embedded(model, settings.batch_size)
    reader, name, started = (
        RequestReader(model, settings.max_prompt_tokens),
        Path(model.name).resolve().name,
        time.time(),
    )

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await backend.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.add_middleware(Guard, api_key, settings.max_body_bytes, settings.max_queue, settings.max_upload_seconds)
    app.add_exception_handler(HTTPException, lambda _, error: ApiError.of(error).response())

    def rating(record: Record, request_id: str) -> Json:
        if log:
            log.write(request_id, record | {"logprobs_of": model.identity})
        return dict(rating_of(record))

    def finished(response: Json, heading: Json) -> Json:
        for choice in response["choices"]:
            if RATED in choice:
                choice["rating"] = rating(choice.pop(RATED), heading["id"])
        return response | heading

    @app.get("/health")
    async def health() -> Response:
        try:
            await backend.check_health()
        except ConfTunerError:
            return ApiError(503, "The model can't be reached.").response()
        return JSONResponse({"status": "ok"})

    @app.get("/v1/models")
    async def models() -> Response:
        listed = {"id": name, "object": "model", "created": int(started), "owned_by": "conftuner"}
        return JSONResponse({"object": "list", "data": [listed]})

    @app.post("/v1/rate")
    async def rate(request: Request) -> Response:
        try:
            record = await run_in_threadpool(reader.reply, request.state.body)
            return JSONResponse(rating(await backend.rate(record), f"rate-{uuid.uuid4().hex}"))
        except Exception as error:
            return ApiError.of(error).response()

    @app.post("/v1/chat/completions")
    async def complete(request: Request) -> Response:
        heading = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}
        try:
            chat = await run_in_threadpool(reader.chat, request.state.body)
            if not chat.body.stream:
                return JSONResponse(finished(await backend.complete(chat), heading | {"object": "chat.completion"}))
            chunks = backend.stream(chat)
            first = await anext(chunks)  # an error up to here can still have its own status
        except Exception as error:
            return ApiError.of(error).response()
        heading["object"] = "chat.completion.chunk"

        async def events() -> AsyncGenerator[str]:
            async with aclosing(chunks):
                try:
                    yield _event(finished(first, heading))
                    async for chunk in chunks:
                        yield _event(finished(chunk, heading))
                    yield "data: [DONE]\n\n"
                except Exception as error:
                    yield _event(ApiError.of(error).body())

        return StreamingResponse(events(), media_type="text/event-stream")

    return app


def _event(value: Json) -> str:
    return f"data: {json.dumps(value)}\n\n"
