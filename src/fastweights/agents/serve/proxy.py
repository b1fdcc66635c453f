"""The backend of `serve --base-url`: it recalls, asks the upstream, and remembers.

A request is passed on with nothing changed but the quotes, and a reply byte for byte. So the upstream judges
every field, and this file knows only where messages and answers are.
"""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager
from functools import cache
from urllib.parse import quote

import httpx2
from starlette.responses import Response, StreamingResponse

from fastweights.agents.assistant.endpoint import Part, is_stream
from fastweights.agents.serve.errors import ApiError, Json, event
from fastweights.agents.serve.turns import Exchange, Turn
from fastweights.agents.serve.upstream import Upstream
from fastweights.common.errors import InputError, Unavailable, first_line
from fastweights.common.terminal import warn
from fastweights.store import AgentMemory, Hit, Tenant

_USE_HEADER, _USES = "X-Fastweights-Memory", ("on", "recall", "off")
_HITS_HEADER, _LONGEST_HEADER = "X-Fastweights-Recalled", 2000
_STREAM_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}  # The latter is for nginx.


class Proxy:
    """Quotes take at most `budget` tokens. With `remembers`, each turn is stored after its answer."""

    largest_body = 50_000_000  # Images are sent inline.

    def __init__(self, store: AgentMemory, upstream: Upstream, budget: int, remembers: bool) -> None:
        self._store, self._upstream, self._budget, self._remembers = store, upstream, budget, remembers
        # With one writer, two copies of a request cannot both find that their turn is new.
        self._writer = ThreadPoolExecutor(1, "remembering")
        self._writes: dict[str, asyncio.Future[None]] = {}  # by tenant, the latest
        self._latest: dict[str, Exchange] = {}

    @asynccontextmanager
    async def models(self, name: str | None) -> AsyncIterator[Response]:
        # Such a name would lead to the upstream's other routes, with its key.
        if name is not None and {"", ".", ".."} & set(re.split(r"[/\\]", name)):
            raise ApiError(404, "model_not_found", f"there is no model {name!r:.80}; list them", "model")
        async with (upstream := self._upstream).call(f"models/{name}" if name else "models") as reply:
            yield Response(await upstream.body_of(reply), reply.status_code, upstream.headers_of(reply))

    @asynccontextmanager
    async def complete(self, body: bytes, headers: Mapping[str, str], tenant: str) -> AsyncIterator[Response]:
        if (use := headers.get(_USE_HEADER, "on").lower()) not in _USES:
            raise ApiError(400, "invalid_value", f"{_USE_HEADER} is {use!r:.40}; give {' or '.join(_USES)}")
        if write := self._writes.get(tenant):
            await asyncio.wait([write])  # What was just said must be found, however soon the client asks.
        body, turn, hits = await asyncio.to_thread(self._prepared, body, tenant, use != "off")

        async with (upstream := self._upstream).call("chat/completions", body) as reply:
            parts: list[Part] = []  # of the reply, so far

            @cache  # It runs once.
            def remember() -> None:
                if turn and self._remembers and use == "on" and reply.status_code == 200:
                    self._writes[tenant] = asyncio.get_running_loop().run_in_executor(
                        self._writer, self._write, tenant, turn, _answer(parts), hits
                    )

            ids = ",".join(quote(hit.id, safe="") for hit in hits) + ","
            shown = upstream.headers_of(reply) | {_HITS_HEADER: ids[:_LONGEST_HEADER].rpartition(",")[0]}
            if is_stream(reply):
                async with aclosing(_passed_on(upstream, reply, parts, remember)) as events:
                    try:
                        yield StreamingResponse(events, 200, shown | _STREAM_HEADERS)
                    finally:
                        remember()  # A user who stops an answer has still said their part.
            else:
                parts.append(Part.of(content := await upstream.body_of(reply)))
                remember()
                yield Response(content, reply.status_code, shown)

    def stop(self) -> None:
        """Answers go on until the server cuts their connections."""

    async def close(self) -> None:
        await asyncio.to_thread(self._writer.shutdown)
        await self._upstream.client.aclose()

    def _memory(self, tenant: str) -> Tenant:
        """What is said in a chat can neither evict nor replace the owner's notes and documents."""
        return self._store.tenant(tenant, trust="ordinary")

    def _prepared(self, body: bytes, tenant: str, recalls: bool) -> tuple[bytes, Turn | None, list[Hit]]:
        """The body for the upstream, the turn unless the memory has no part in it, and what was recalled."""
        messages = (request := _parsed(body))["messages"]
        if not (recalls and (turn := Turn.of(messages))):
            return body, None, []
        try:
            hits, messages = turn.recall(self._memory(tenant), self._budget)
        except InputError as error:  # Any text can be a query, so the fault is the store's.
            raise Unavailable(str(error)) from None
        if hits:
            body = json.dumps(request | {"messages": messages}, separators=(",", ":")).encode()
        return body, turn, hits

    def _write(self, tenant: str, turn: Turn, answer: str, hits: list[Hit]) -> None:
        if turn.quotes(self._latest.get(tenant)):
            return
        self._latest[tenant] = turn.exchange(answer)
        try:
            turn.remember(self._memory(tenant), answer, hits)
        except Exception as error:  # The client has its answer, and there is nobody else to tell.
            warn(f"a turn of the tenant {tenant} was not remembered: {first_line(error)}")


def _parsed(body: bytes) -> Json:
    try:
        request = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, "invalid_json", f"the body is not valid JSON in UTF-8 ({error})") from None
    messages = request.get("messages") if isinstance(request, dict) else None
    if not isinstance(messages, list) or not all(
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and isinstance(message.get("content"), str | list | None)
        for message in messages
    ):
        problem = 'the body needs a list of messages, such as [{"role": "user", "content": "Hi"}]; give one'
        raise ApiError(400, "invalid_value", problem, "messages")
    return request


def _answer(parts: list[Part]) -> str:
    """Its text, or nothing if it failed or was stopped, or if it only leads up to a tool's call."""
    is_void = any(part.error or part.calls_tool for part in parts) or not any(part.is_last for part in parts)
    return "" if is_void else "".join(part.text for part in parts)


async def _passed_on(
    upstream: Upstream, reply: httpx2.Response, parts: list[Part], on_finish: Callable[[], None]
) -> AsyncGenerator[bytes]:
    """The stream's bytes. It fills `parts`, and calls `on_finish` before the client can see the end."""
    try:
        async with aclosing(upstream.lines_of(reply)) as chunks:
            async for chunk in chunks:
                new = [Part.of(line[5:].strip()) for line in chunk.splitlines() if line.startswith(b"data:")]
                parts += new
                if any(part.is_last for part in new):
                    on_finish()
                yield chunk
        if parts and not (parts[-1].error or any(part.is_last for part in parts)):
            raise upstream.failure("upstream_broke_off", "broke off its answer")
    except ApiError as error:
        on_finish()
        yield b"\n" + event(error.body())
