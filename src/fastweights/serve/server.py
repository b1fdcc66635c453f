"""Running the routes on Uvicorn, and stopping without a wait for long answers."""

import asyncio
from socket import socket

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from fastweights.serve.app import make_app
from fastweights.serve.queueing import RequestQueue

# When the server stops, clients have this long to take their errors. Then their connections are cut.
_GRACE_SECONDS = 2


class _Connection(H11Protocol):
    """Uvicorn answers a malformed body with a 400 even if we answer too, and the second answer raises."""

    def send_400_response(self, msg: str) -> None:
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            super().send_400_response(msg)
        if self.cycle:
            self.cycle.disconnected = True
        self.transport.close()


class Server(uvicorn.Server):
    """`run([socket])` serves until Ctrl-C, or until `should_exit` is set."""

    def __init__(self, queue: RequestQueue, name: str, key: str | None) -> None:
        app = make_app(queue, name, key)
        super().__init__(
            uvicorn.Config(
                app, http=_Connection, lifespan="off", ws="none", log_config=None, server_header=False
            )
        )
        self.queue = queue

    async def shutdown(self, sockets: list[socket] | None = None) -> None:
        self.queue.stop()
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._cut_connections)
        await super().shutdown(sockets)
        self.queue.close()

    def _cut_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
