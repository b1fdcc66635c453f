"""The backend of `serve --memory`: a reader's folder, and its own model, under one name."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from starlette.responses import Response, StreamingResponse

from fastweights.agents.serve.app import json_response
from fastweights.agents.serve.errors import ApiError, as_api_error, event
from fastweights.reader import Answer
from fastweights.reader.serving.protocol import ChatRequest, Completion
from fastweights.reader.serving.queueing import RequestQueue


class Reading:
    """Serves `queue` as the model `name`."""

    largest_body = 1_000_000

    def __init__(self, queue: RequestQueue, name: str) -> None:
        self.queue, self._name = queue, name
        self._card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "fastweights"}

    @asynccontextmanager
    async def models(self, name: str | None) -> AsyncIterator[Response]:
        self._check_name(name)
        yield json_response(self._card if name else {"object": "list", "data": [self._card]})

    @asynccontextmanager
    async def complete(self, body: bytes, headers: Mapping[str, str], tenant: str) -> AsyncIterator[Response]:
        chat = ChatRequest.parse(body)
        self._check_name(chat.model)
        shapes = Completion(self._name, chat.stream_options.include_usage)
        pieces = asyncio.Queue[str | None]()  # None follows the last.
        answering = asyncio.create_task(self.queue.answer(chat, pieces.put_nowait))
        answering.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            # A stream starts with its first piece, so that an error before that still gets its own status.
            if (first := await pieces.get()) is None:
                answering.result()
            if chat.stream:
                events = _events(first, pieces, answering, shapes)
                yield StreamingResponse(events, 200, {"Cache-Control": "no-store"}, "text/event-stream")
            else:
                yield json_response(shapes.whole(answering.result()))
        finally:
            answering.cancel()

    def stop(self) -> None:
        self.queue.stop()

    async def close(self) -> None:
        self.queue.close()

    def _check_name(self, asked: str | None) -> None:
        if asked not in (None, self._name):
            message = f"there is no model {asked!r:.80}; use {self._name!r}"
            raise ApiError(404, "model_not_found", message, "model")


async def _events(
    piece: str | None, later: asyncio.Queue[str | None], answering: asyncio.Task[Answer], shapes: Completion
) -> AsyncIterator[bytes]:
    yield event(shapes.chunk(role="assistant", content=""))
    while piece is not None:
        yield event(shapes.chunk(content=piece))
        piece = await later.get()
    if error := answering.exception():
        yield event(as_api_error(error).body())
    else:
        yield b"".join(map(event, shapes.last_chunks(answering.result()))) + b"data: [DONE]\n\n"
