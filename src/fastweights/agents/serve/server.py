"""Running the routes on Uvicorn, and stopping without a wait for long answers."""

import asyncio
from contextlib import suppress
from socket import IPPROTO_TCP, TCP_NODELAY, socket

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from fastweights.agents.serve.access import Keys
from fastweights.agents.serve.app import Backend, make_app

# When the server stops, clients have this long to take their errors. Then their connections are cut.
_GRACE_SECONDS = 2


class _Connection(H11Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """On a socket of ours, asyncio lets a first token wait 40 ms for the headers to be acknowledged."""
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


class Server(uvicorn.Server):
    """`run([socket])` serves until Ctrl-C, or until `should_exit` is set."""

    def __init__(self, backend: Backend, keys: Keys) -> None:
        app = make_app(backend, keys)
        super().__init__(
            uvicorn.Config(
                app, http=_Connection, lifespan="off", ws="none", log_config=None, server_header=False
            )
        )
        self.backend = backend

    async def shutdown(self, sockets: list[socket] | None = None) -> None:
        self.backend.stop()
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._cut_connections)
        await super().shutdown(sockets)
        await self.backend.close()

    def _cut_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
