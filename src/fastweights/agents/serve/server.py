"""The HTTP server, with all that the two backends share: routes, CORS, limits, and clients that leave."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from socket import IPPROTO_TCP, TCP_NODELAY, socket
from typing import Any, Protocol

import anyio
import h11
import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from fastweights.agents.serve.access import Keys, admitted
from fastweights.agents.serve.errors import ApiError, Json, as_api_error

BODY_SECONDS = 30
# When the server stops, clients have this long to take their errors. Then their connections are cut.
_GRACE_SECONDS = 2
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_ROUTES = "the routes are POST /v1/chat/completions and GET /v1/models"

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


class Server(uvicorn.Server):
    """`run([socket])` serves until Ctrl-C, or until `should_exit` is set."""

    def __init__(self, backend: Backend, keys: Keys) -> None:
        self.backend, self._keys = backend, keys
        app: ASGIApp = self._respond
        if keys:
            # A browser first asks, without the key, whether it may send it. No cookie counts here, so a page
            # from any origin can do only what its key allows.
            app = CORSMiddleware(
                app, ["*"], ["GET", "POST"], ["*"], expose_headers=["*"], allow_private_network=True
            )
        plain: dict[str, Any] = dict(ws="none", lifespan="off", log_config=None, server_header=False)
        super().__init__(uvicorn.Config(app, interface="asgi3", http=_Connection, **plain))

    async def shutdown(self, sockets: list[socket] | None = None) -> None:
        def cut_connections() -> None:
            for connection in list(self.server_state.connections):
                connection.transport.abort()

        self.backend.stop()
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, cut_connections)
        await super().shutdown(sockets)
        await self.backend.close()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_when_the_client_leaves() -> None:
            """Starlette would not notice that while the model is silent."""
            while (await receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks, AsyncExitStack() as stack:
            stack.callback(tasks.cancel_scope.cancel)
            try:
                answering = await self._routed(Request(scope, receive))
                tasks.start_soon(cancel_when_the_client_leaves)
                response = await stack.enter_async_context(answering)
            except ClientDisconnect:
                return
            except Exception as error:
                refusal = as_api_error(error)
                response = json_response(refusal.body(), refusal.status)
            if isinstance(response, StreamingResponse):
                await response.stream_response(send)
            else:
                await response(scope, receive, send)

    async def _routed(self, request: Request) -> Answering:
        tenant = admitted(request.headers, self._keys)
        match request.method, request.scope["path"].strip("/").split("/"):
            case "GET" | "HEAD", ["v1", "models", *name]:
                return self.backend.models("/".join(name) or None)
            case "POST", ["v1", "chat", "completions"]:
                body = await _body(request, self.backend.largest_body)
                return self.backend.complete(body, request.headers, tenant)
            case _, ["v1", "models", *_] | ["v1", "chat", "completions"]:
                raise ApiError(405, "unknown_route", f"Method Not Allowed; {_ROUTES}")
        raise ApiError(404, "unknown_route", f"Not Found; {_ROUTES}")


async def _body(request: Request, largest: int) -> bytes:
    too_large = ApiError(413, "request_too_large", f"the body is over {largest:,} bytes; send less")
    if int(request.headers.get("content-length", 0)) > largest:
        raise too_large
    # A form on a web page cannot send this type.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "unsupported_media_type", "send the body with Content-Type: application/json")
    body = bytearray()
    with anyio.move_on_after(BODY_SECONDS):
        async for chunk in request.stream():
            body += chunk
            if len(body) > largest:
                raise too_large
        return bytes(body)
    raise ApiError(408, "request_timeout", f"the body took over {BODY_SECONDS} s; send it again")


def json_response(content: Json, status: int = 200) -> Response:
    # Starlette's `JSONResponse` fails on a source whose file's name is not UTF-8.
    return Response(json.dumps(content), status, _ERROR_HEADERS.get(status), "application/json")


class _Connection(H11Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Without this, a first token waits 40 ms. asyncio sets it only on sockets of its own."""
        super().connection_made(transport)
        with suppress(OSError):  # The client may have gone already.
            transport.get_extra_info("socket").setsockopt(IPPROTO_TCP, TCP_NODELAY, True)

    def send_400_response(self, msg: str) -> None:
        """Uvicorn answers a malformed body even if we answer too, and the second answer raises."""
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            super().send_400_response(msg)
        if self.cycle:
            self.cycle.disconnected = True
        self.transport.close()
