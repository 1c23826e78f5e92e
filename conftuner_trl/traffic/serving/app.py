"""The routes, and the command that serves them."""

import json
import logging
import socket
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response, StreamingResponse

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.hub.confident_model import ConfidentModel
from conftuner_trl.traffic.serving.backend import RATED, Backend
from conftuner_trl.traffic.serving.dialects import Json
from conftuner_trl.traffic.serving.embedded import Embedded
from conftuner_trl.traffic.serving.errors import ApiError
from conftuner_trl.traffic.serving.guard import Guard
from conftuner_trl.traffic.serving.meters import Meters
from conftuner_trl.traffic.serving.proxy import Proxy
from conftuner_trl.traffic.serving.ratings import Ratings, ReplyName
from conftuner_trl.traffic.serving.reply_log import AmbiguousIdError, ReplyLog
from conftuner_trl.traffic.serving.requests import Feedback, RequestReader, validated
from conftuner_trl.traffic.serving.settings import ServerSettings, own_key
from conftuner_trl.traffic.serving.upstream import Upstream
from conftuner_trl.traffic.serving.written import LoggedReplies, RatedReplies

logger = logging.getLogger(__name__)
_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE"]


def serve(model: ConfidentModel | None, settings: ServerSettings, log: ReplyLog | None = None) -> None:
    """Serve until interrupted."""
    settings.check_access()
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:  # before the weights are loaded, which may take minutes
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        raise ConfTunerError(f"Could not listen on {settings.host}, port {settings.port}: {error.strerror}.") from error
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        app = build_app(model, settings, own_key(), log)
        host = f"[{settings.host}]" if family == socket.AF_INET6 else settings.host
        doing = f"Serving {model.name}" if model else "Logging, with no ratings,"
        logger.info(f"{doing} at http://{host}:{settings.port}/v1")
        # The access log is off, since a client may put a key or a prompt into a URL.
        uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False)).run([listener])


def build_app(
    model: ConfidentModel | None, settings: ServerSettings, api_key: str = "", log: ReplyLog | None = None
) -> FastAPI:
    """The application, with the model loaded unless it has an upstream. With no model, it logs a writer's replies."""
    ratings = Ratings(model, meters := Meters(), log)
    replies = LoggedReplies(ratings)
    if model:
        backend: Backend = Upstream(model, model.served) if model.served else Embedded(model, settings.batch_size)
        reader = RequestReader(model, settings.max_prompt_tokens)
        name, started = Path(model.name).resolve().name, time.time()
        replies = RatedReplies(ratings, backend, reader, settings.max_rating_seconds)
    proxy = Proxy(settings, api_key, replies) if settings.writer_url else None

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        if proxy:
            await replies.warm_up()
        yield
        if model:
            await backend.close()
        if proxy:
            await proxy.client.aclose()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.add_middleware(Guard, api_key, settings.max_body_bytes, settings.max_queue, settings.max_upload_seconds, meters)
    for kind in (HTTPException, ApiError, ConfTunerError):
        app.add_exception_handler(kind, lambda _, error: ApiError.of(error).response())

    def finished(response: Json, heading: Json) -> Json:
        for choice in response["choices"]:
            if RATED in choice:
                named = ReplyName(heading["id"], heading["id"], choice.get("index", 0))
                choice |= ratings.give(named, choice.pop(RATED))
        return response | heading

    @app.get("/health")
    async def health() -> Response:
        try:
            if not proxy:  # a proxy gives replies even while it can't rate them, so it must stay in service
                await backend.check_health()
        except ConfTunerError:
            return ApiError(503, "The model can't be reached.").response()
        if log and log.unlogged:  # replies still go out, and a restart would free no disk
            return JSONResponse({"status": "degraded", "unlogged": log.unlogged})
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(meters.registry), media_type=CONTENT_TYPE_LATEST)

    @app.post("/v1/rate")
    async def rate(request: Request) -> Response:
        if not model:
            raise ApiError(400, "This server only logs. To rate replies, start it with a verifier.")
        try:
            record, rating_id = await run_in_threadpool(reader.reply, request.state.body), f"rate-{uuid.uuid4().hex}"
            given = ratings.give(ReplyName(rating_id, rating_id), await backend.rate(record))
            return JSONResponse(given["rating"], headers={"X-Request-Id": rating_id})
        except Exception as error:
            return ApiError.of(error).response()

    @app.get("/v1/ratings/{response_id:path}")
    async def recent_rating(response_id: str, choice: int = 0) -> Response:
        return JSONResponse(ratings.find(response_id, choice))

    @app.post("/v1/feedback")
    async def feedback(request: Request) -> Response:
        if not log:
            raise ApiError(400, "Labels are kept in the log. Start the server with --log.")
        label = validated(Feedback, request.state.body).model_dump(exclude_defaults=True)
        if not (given := label.pop("reply_id", None) or label.get("id")):
            raise ApiError(400, "id: Field required.", "id")
        label["id"] = given
        ratings.check_is_unique(label["id"], label.get("choice", 0))  # the other reply may be in a log moved away
        try:
            is_stored = await run_in_threadpool(log.label, label)
        except AmbiguousIdError as error:
            raise ApiError(409, str(error), "id", "ambiguous_id") from error
        except OSError as error:
            raise ApiError(503, f"The label could not be stored: {error.strerror}.") from error
        if not is_stored:
            raise ApiError(404, "The log has no reply with that id.", "id", "not_found")
        return JSONResponse({"id": label["id"], "stored": True})

    if proxy:

        @app.api_route("/openai/{path:path}", methods=_METHODS)
        @app.api_route("/v1/{path:path}", methods=_METHODS)
        async def forward(request: Request, path: str) -> Response:
            return await proxy.forward(request, path)

        return app

    @app.get("/v1/models")
    async def models() -> Response:
        listed = {"id": name, "object": "model", "created": int(started), "owned_by": "conftuner"}
        return JSONResponse({"object": "list", "data": [listed]})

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
