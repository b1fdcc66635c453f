"""Requests take turns at the model, which runs in one thread of its own.

The event loop thus stays free to refuse other requests, and to notice a client that has left. A request's
chat is only ever an argument, so nothing of it is there for the next one to see.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Event

from fastweights.agents.serve.errors import ApiError
from fastweights.reader import Answer
from fastweights.reader.serving.following import FollowingReader
from fastweights.reader.serving.protocol import ChatRequest


class RequestQueue:
    """At most `size` requests wait while one is answered."""

    def __init__(self, reader: FollowingReader, size: int) -> None:
        self._reader, self._size = reader, size
        self._thread, self._turn = ThreadPoolExecutor(1, "model"), asyncio.Lock()
        self._stopping, self.admitted = Event(), 0

    async def answer(self, request: ChatRequest, on_text: Callable[[str], None]) -> Answer:
        """`on_text` is called in the event loop, if the request streams. Cancelling this stops the model."""
        messages, options = request.chat(), request.options()
        self._reader.check_fits(messages)
        if self.admitted > self._size:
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

    def stop(self) -> None:
        """Ends the current answer at its next piece, and every later one before it starts."""
        self._stopping.set()

    def close(self) -> None:
        self.stop()
        self._thread.shutdown()
