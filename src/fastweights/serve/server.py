"""Running the routes on Uvicorn, and stopping without a wait for long answers."""

import asyncio
from socket import socket

import uvicorn

from fastweights.serve.app import make_app
from fastweights.serve.queueing import RequestQueue

# When the server stops, clients have this long to take their errors. Then their connections are cut.
_GRACE_SECONDS = 2


class Server(uvicorn.Server):
    """`run([socket])` serves until Ctrl-C, or until `should_exit` is set."""

    def __init__(self, queue: RequestQueue, name: str, key: str | None) -> None:
        app = make_app(queue, name, key)
        super().__init__(uvicorn.Config(app, lifespan="off", ws="none", log_config=None, server_header=False))
        self.queue = queue

    async def shutdown(self, sockets: list[socket] | None = None) -> None:
        self.queue.stop()
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._cut_connections)
        await super().shutdown(sockets)
        self.queue.close()

    def _cut_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
