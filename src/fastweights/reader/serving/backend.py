"""The backend of `serve --memory`: a reader's folder, and its own model, under one name.

Requests take turns at the model, which runs in one thread of its own. The event loop thus stays free to
refuse other requests, and to notice a client that has left. A request's chat is only ever an argument, so
nothing of it is there for the next one to see.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from threading import Event

from starlette.responses import Response, StreamingResponse

from fastweights.agents.serve.errors import ApiError, as_api_error, event
from fastweights.agents.serve.server import json_response
from fastweights.reader import Answer
from fastweights.reader.serving.following import FollowingReader
from fastweights.reader.serving.protocol import ChatRequest, Completion


class FolderBackend:
    """Serves `reader` as the model `name`. At most `queue` requests wait while one is answered."""

    largest_body = 1_000_000

    def __init__(self, reader: FollowingReader, name: str, queue: int) -> None:
        self._reader, self._name, self._queue, self.admitted = reader, name, queue, 0
        self._thread, self._turn, self._stopping = ThreadPoolExecutor(1, "model"), asyncio.Lock(), Event()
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
        answering = asyncio.create_task(self._answer(chat, pieces.put_nowait))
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
        """Ends the current answer at its next piece, and every later one before it starts."""
        self._stopping.set()

    async def close(self) -> None:
        self.stop()
        self._thread.shutdown()

    async def _answer(self, request: ChatRequest, on_text: Callable[[str], None]) -> Answer:
        """`on_text` is called in the event loop, if the request streams. Cancelling this stops the model."""
        messages, options = request.chat(), request.options()
        self._reader.check_fits(messages)
        if self.admitted > self._queue:
            raise ApiError(429, "queue_full", "too many requests are waiting; try again soon")
        loop, abandoned = asyncio.get_running_loop(), Event()

        def check_wanted() -> None:
            if abandoned.is_set() or self._stopping.is_set():
                raise ApiError(503, "shutting_down", "the server is stopping; try again when it is back")

        def pass_on(text: str) -> None:
            check_wanted()
            if request.stream:
                loop.call_soon_threadsafe(on_text, text)

        def work() -> Answer:
            check_wanted()
            return self._reader.chat(messages, options, pass_on, is_shown=request.stream)

        self.admitted += 1
        try:
            # Waiting here, and not in the thread's queue, lets a cancelled request leave at once.
            async with self._turn:
                return await loop.run_in_executor(self._thread, work)
        finally:
            abandoned.set()
            self.admitted -= 1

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
