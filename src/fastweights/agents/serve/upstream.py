"""The server that runs the model: calling it, and what a client may see of its replies.

No header of a client's goes to it, so neither does the client's key. Its own key is masked in whatever it
sends back, and its redirects are not passed on, as a client would follow one with its key.
"""

import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager

import httpx2

from fastweights.agents.assistant.endpoint import KEY_VARIABLE, Endpoint, is_loopback
from fastweights.agents.serve.errors import ApiError
from fastweights.common.errors import InputError
from fastweights.common.terminal import warn

_PASSED_HEADERS = re.compile(r"content-type|retry-after(-ms)?|x-should-retry|x-request-id|x-ratelimit-[\w-]+")
_WITH_LOOPBACK = ("127.0.0.1", "::1", "0.0.0.0", "::")


class Upstream(Endpoint):
    def __init__(self, base_url: str, key: str | None) -> None:
        super().__init__(base_url, key)
        self.client = httpx2.AsyncClient(**self.client_options())

    def check_is_not(self, host: str, port: int) -> None:
        """vLLM and `transformers serve` have the same default port as this server."""
        is_here = self.url.host == host or (is_loopback(self.url.host) and host in _WITH_LOOPBACK)
        if is_here and self.url.port == port:
            raise InputError("--base-url is this server's own address; choose another --port")

    @asynccontextmanager
    async def call(self, route: str, body: bytes | None = None) -> AsyncIterator[httpx2.Response]:
        """POSTs `body`, or else GETs. Leaving the block ends the call."""
        try:
            reply = await self.client.send(self.request(route, body), stream=True)
        except httpx2.HTTPError as error:
            raise self.failure("upstream_unreachable", "cannot be reached", error) from None
        async with aclosing(reply):
            if reply.status_code == 401:  # Its text may quote a part of the key.
                raise self.failure("upstream_key_refused", f"wants another key in {KEY_VARIABLE}")
            if 300 <= reply.status_code < 400:
                raise self.failure("upstream_redirects", "redirects, so --base-url must be corrected")
            yield reply

    def headers_of(self, reply: httpx2.Response) -> dict[str, str]:
        return {
            name: self.masked(value, is_error=name != "content-type").decode("latin-1")
            for raw_name, value in reply.headers.raw
            if _PASSED_HEADERS.fullmatch(name := raw_name.decode("latin-1").lower())
        }

    async def lines_of(self, reply: httpx2.Response) -> AsyncGenerator[bytes]:
        """The body, as soon as each line is whole. A client can use no less, and a key is never cut."""

        def masked(text: bytearray) -> bytes:
            return self.masked(bytes(text), is_error=reply.status_code >= 400 or b'"error"' in text)

        held = bytearray()
        try:
            async for chunk in reply.aiter_bytes():
                if end := max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1:
                    yield masked(held + chunk[:end])
                    held.clear()
                held += chunk[end:]
        except httpx2.HTTPError as error:
            raise self.failure("upstream_broke_off", "broke off its answer", error) from None
        if held:
            yield masked(held)

    async def body_of(self, reply: httpx2.Response) -> bytes:
        return b"".join([lines async for lines in self.lines_of(reply)])

    def failure(self, code: str, problem: str, error: Exception | None = None) -> ApiError:
        """The address and the cause are printed, and kept from the client."""
        warn(f"{self.address} {problem}" + (f" ({self.cause(error)})" if error else ""))
        return ApiError(502, code, f"the model's server {problem}; see this server's output")
