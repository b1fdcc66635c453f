"""The routes. Every refusal has OpenAI's shape, so that its clients raise their usual errors."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Mapping

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from fastweights.common.errors import InputError, Unavailable, first_line
from fastweights.common.terminal import warn
from fastweights.reader import Answer
from fastweights.serve.access import check_access
from fastweights.serve.protocol import ApiError, ChatRequest, Completion, Json
from fastweights.serve.queueing import RequestQueue

MAX_BODY_BYTES = 1_000_000
BODY_SECONDS = 30
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_CLIENT_LEFT = 499  # Nobody receives it.


def make_app(queue: RequestQueue, name: str, key: str | None) -> Starlette:
    """Serves `queue` as the model `name`."""
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "fastweights"}

    def check_name(asked: str | None) -> None:
        if asked not in (None, name):
            raise ApiError(404, "model_not_found", f"there is no model {asked!r:.80}; use {name!r}", "model")

    async def models(request: Request) -> Response:
        return _json({"object": "list", "data": [card]})

    async def model(request: Request) -> Response:
        check_name(request.path_params["name"])
        return _json(card)

    async def completions(request: Request) -> Response:
        try:
            chat = ChatRequest.parse(await _body(request))
            check_name(chat.model)
            return await _complete(request, chat, queue, Completion(name, chat.stream_options.include_usage))
        except ClientDisconnect:
            return Response(status_code=_CLIENT_LEFT)
        except Exception as error:
            return _refusal(_as_api_error(error))

    routes = [
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/v1/chat/completions", completions, methods=["POST"]),
    ]
    handlers = dict.fromkeys((ApiError, HTTPException), _handle)
    return Starlette(routes=routes, middleware=[Middleware(_guarded, key)], exception_handlers=handlers)


def _guarded(app: ASGIApp, key: str | None) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            check_access(Headers(scope=scope), key)
        except ApiError as error:
            await _refusal(error)(scope, receive, send)
        else:
            await app(scope, receive, send)

    return guard


async def _body(request: Request) -> bytes:
    """Starlette's own limit on a body refuses in plain text, so this one is ours."""

    def check_size(size: int) -> None:
        if size > MAX_BODY_BYTES:
            raise ApiError(413, "request_too_large", f"the body is over {MAX_BODY_BYTES:,} bytes; send less")

    check_size(int(request.headers.get("content-length", 0)))
    # A form on a web page cannot send this type.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "unsupported_media_type", "send the body with Content-Type: application/json")
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                check_size(len(body))
    except TimeoutError:
        raise ApiError(
            408, "request_timeout", f"the body took over {BODY_SECONDS} s; send it again"
        ) from None
    return bytes(body)


async def _complete(request: Request, chat: ChatRequest, queue: RequestQueue, shapes: Completion) -> Response:
    pieces = asyncio.Queue[str | None]()  # None follows the last.
    answering = asyncio.create_task(queue.answer(chat, pieces.put_nowait))
    # The body has been read, so the next message can only say that the client has left.
    leaving = asyncio.ensure_future(request.receive())
    leaving.add_done_callback(lambda _: answering.cancel())
    answering.add_done_callback(lambda _: leaving.cancel())
    answering.add_done_callback(lambda _: pieces.put_nowait(None))

    # A stream starts with its first piece, so that an error before that still gets its own status.
    if (first := await pieces.get()) is None:
        if answering.cancelled():
            raise ClientDisconnect
        answer = answering.result()
        if not chat.stream:
            return _json(shapes.whole(answer))
    events = _events(first, pieces, answering, shapes)
    return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-store"})


async def _events(
    piece: str | None, later: asyncio.Queue[str | None], answering: asyncio.Task[Answer], shapes: Completion
) -> AsyncIterator[str]:
    def event(content: Json) -> str:
        return f"data: {json.dumps(content)}\n\n"

    yield event(shapes.chunk(role="assistant", content=""))
    while piece is not None:
        yield event(shapes.chunk(content=piece))
        piece = await later.get()
    if answering.cancelled():
        return
    if error := answering.exception():
        yield event(_as_api_error(error).body())
    else:
        yield "".join(map(event, shapes.last_chunks(answering.result()))) + "data: [DONE]\n\n"


def _as_api_error(error: BaseException) -> ApiError:
    """What is not the client's fault is printed, and the client learns none of the server's paths."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        return ApiError(400, "invalid_request", str(error))
    if isinstance(error, Unavailable):
        warn(str(error))
        return ApiError(503, "memory_unavailable", "the memory cannot be read; see the server's output")
    warn(f"an answer failed with {type(error).__name__}: {first_line(error)}")
    return ApiError(500, "internal_error", "the answer failed; see the server's output")


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}; the routes are POST /v1/chat/completions and GET /v1/models"
        return _refusal(ApiError(error.status_code, "unknown_route", message), error.headers)
    return _refusal(_as_api_error(error))


def _refusal(error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
    return _json(error.body(), error.status, headers or _ERROR_HEADERS.get(error.status))


def _json(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # Starlette's `JSONResponse` fails on a source whose file's name is not UTF-8.
    return Response(json.dumps(content), status, headers, "application/json")
