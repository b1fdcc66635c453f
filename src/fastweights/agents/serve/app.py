"""The routes, and all that the two backends have in common: keys, CORS, limits, and clients that leave."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Protocol

import anyio
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from fastweights.agents.serve.access import Keys, admitted
from fastweights.agents.serve.errors import ApiError, Json, as_api_error

BODY_SECONDS = 30
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_CLIENT_LEFT = 499  # Nobody receives it.

# It is left once its response has been sent, and cancelled as soon as the client has gone.
Answering = AbstractAsyncContextManager[Response]


class Backend(Protocol):
    """What answers. `largest_body` is in bytes."""

    largest_body: int

    def models(self, name: str | None) -> Answering:
        """One model's card, or the list."""

    def complete(self, body: bytes, headers: Mapping[str, str], tenant: str) -> Answering: ...

    def stop(self) -> None:
        """The server is stopping, and clients are still connected."""

    async def close(self) -> None:
        """The last client has gone."""


def make_app(backend: Backend, keys: Keys) -> Starlette:
    async def models(request: Request) -> ASGIApp:
        return _while_connected(backend.models(request.path_params.get("name")))

    async def completions(request: Request) -> ASGIApp:
        try:
            body = await _body(request, backend.largest_body)
        except ClientDisconnect:
            return Response(status_code=_CLIENT_LEFT)
        return _while_connected(backend.complete(body, request.headers, request.scope["tenant"]))

    routes = [
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route("/v1/chat/completions", completions, methods=["POST"]),
    ]
    middleware = [Middleware(_guarded, keys)]
    if keys:
        # A browser first asks, without the key, whether it may send it. No cookie counts here, so a page
        # from any origin can do only what its key allows.
        allowed = dict(allow_origins=["*"], allow_methods=["GET", "POST"], allow_headers=["*"])
        cors = Middleware(CORSMiddleware, **allowed, expose_headers=["*"], allow_private_network=True)  # type: ignore[arg-type]
        middleware.insert(0, cors)
    handlers = dict.fromkeys((ApiError, HTTPException), _handle)
    return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)


def _guarded(app: ASGIApp, keys: Keys) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            scope["tenant"] = admitted(Headers(scope=scope), keys)
        except ApiError as error:
            await _refusal(error)(scope, receive, send)
        else:
            await app(scope, receive, send)

    return guard


async def _body(request: Request, largest: int) -> bytes:
    """Starlette's own limit on a body refuses in plain text, so this one is ours."""

    def check_size(size: int) -> None:
        if size > largest:
            raise ApiError(413, "request_too_large", f"the body is over {largest:,} bytes; send less")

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


def _while_connected(answering: Answering) -> ASGIApp:
    """Starlette alone would not notice a client that leaves while the model is silent."""

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks, AsyncExitStack() as stack:
            tasks.start_soon(watch)
            stack.callback(tasks.cancel_scope.cancel)
            try:
                response = await stack.enter_async_context(answering)
            except Exception as error:
                response = _refusal(as_api_error(error))
            if isinstance(response, StreamingResponse):
                await response.stream_response(send)
            else:
                await response(scope, receive, send)

    return respond


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}; the routes are POST /v1/chat/completions and GET /v1/models"
        return _refusal(ApiError(error.status_code, "unknown_route", message), error.headers)
    return _refusal(as_api_error(error))


def _refusal(error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
    return json_response(error.body(), error.status, headers or _ERROR_HEADERS.get(error.status))


def json_response(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # Starlette's `JSONResponse` fails on a source whose file's name is not UTF-8.
    return Response(json.dumps(content), status, headers, "application/json")
