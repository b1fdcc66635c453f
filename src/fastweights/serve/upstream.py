"""The server that runs the model: calling it, and what a client may see of its replies.

No header of a client's goes to it, so neither does the client's key. Its own key is masked in whatever it
sends back, and its redirects are not passed on, as a client would follow one with its key.
"""

import json
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from urllib.parse import quote

import httpx2

from fastweights.common.errors import InputError, first_line
from fastweights.common.terminal import warn
from fastweights.serve.access import is_loopback
from fastweights.serve.errors import ApiError
from fastweights.serve.keys import check_key

KEY_VARIABLE = "FASTWEIGHTS_UPSTREAM_KEY"

_PASSED_HEADERS = re.compile(r"content-type|retry-after(-ms)?|x-should-retry|x-request-id|x-ratelimit-[\w-]+")
_WITH_LOOPBACK = ("127.0.0.1", "::1", "0.0.0.0", "::")
_CONNECT_SECONDS = 10
_IDLE_SECONDS = 2  # Servers close a connection that has been idle for 5, and a request then could be lost.
# A shorter key may be a word, such as "ollama", that an answer can have too. So only errors are masked then.
_UNMISTAKABLE = 16


class Upstream:
    """`address` is `base_url` without its query, which may hold a secret."""

    def __init__(self, base_url: str, key: str | None) -> None:
        try:
            self._url = url = httpx2.URL(base_url)
            is_valid = url.scheme in ("http", "https") and url.host and 0 < (url.port or 80) < 2**16
        except (httpx2.InvalidURL, UnicodeError):
            is_valid = False
        if not is_valid:
            raise InputError("--base-url is not a web address; give one such as http://127.0.0.1:11434/v1")
        if url.userinfo:
            raise InputError(f"--base-url has a user's name or a password; put the key in {KEY_VARIABLE}")
        self.address = str(url.copy_with(query=None, fragment=None)).rstrip("/")
        # A compressed stream may be held back until a block is full.
        self._headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        self._headers["User-Agent"], self._key = "fastweights", key or ""
        if key is not None:
            check_key(KEY_VARIABLE, key)
            self._headers["Authorization"] = f"Bearer {key}"
        self._client = httpx2.AsyncClient(
            # A model may think for any time. The client decides when to give up, and that ends the call.
            timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=_IDLE_SECONDS),
            trust_env=not is_loopback(url.host),  # Memories for a local model must not go to HTTP_PROXY.
        )

    def check_is_not(self, listening: tuple[str, int]) -> None:
        """vLLM and `transformers serve` have the same default port as this server."""
        host, port = listening[:2]
        is_here = self._url.host == host or (is_loopback(self._url.host) and host in _WITH_LOOPBACK)
        if is_here and self._url.port == port:
            raise InputError("--base-url is this server's own address; choose another --port")

    @asynccontextmanager
    async def call(self, route: str, body: bytes | None = None) -> AsyncIterator["Reply"]:
        """POSTs `body`, or else GETs. Leaving the block ends the call."""
        url = httpx2.URL(f"{self.address}/{quote(route, safe='/:@')}", query=self._url.query or None)
        # A request that the client built would carry the cookies that another tenant's call was given.
        request = httpx2.Request("GET" if body is None else "POST", url, headers=self._headers, content=body)
        try:
            response = await self._client.send(request, stream=True)
        except httpx2.HTTPError as error:
            raise self.failure("upstream_unreachable", "cannot be reached", error) from None
        async with aclosing(response):
            if response.status_code == 401:  # Its text may quote a part of the key.
                raise self.failure("upstream_key_refused", f"wants another key in {KEY_VARIABLE}")
            if 300 <= response.status_code < 400:
                raise self.failure("upstream_redirects", "redirects, so --base-url must be corrected")
            yield Reply(self, response)

    def failure(self, code: str, problem: str, error: Exception | None = None) -> ApiError:
        """The address and the cause are printed, and kept from the client."""
        cause = f" ({first_line(error) or type(error).__name__})" if error else ""
        warn(f"{self.address} {problem}{self.masked(cause.encode(errors='replace')).decode()}")
        return ApiError(502, code, f"the model's server {problem}; see this server's output")

    def masked(self, text: bytes, is_error: bool = True) -> bytes:
        if self._key and (is_error or len(self._key) >= _UNMISTAKABLE):
            in_json = json.dumps(self._key)[1:-1]
            for spelling in (self._key, in_json, in_json.replace("/", r"\/")):
                text = text.replace(spelling.encode(), b"[masked-key]")
        return text

    async def close(self) -> None:
        await self._client.aclose()


class Reply:
    """The part of a response that a client may see."""

    def __init__(self, upstream: Upstream, response: httpx2.Response) -> None:
        self._upstream, self._response, self.status = upstream, response, response.status_code
        self.headers = {
            name: upstream.masked(value, is_error=name != "content-type").decode("latin-1")
            for raw_name, value in response.headers.raw
            if _PASSED_HEADERS.fullmatch(name := raw_name.decode("latin-1").lower())
        }
        # Not every server calls its stream text/event-stream.
        kind = self.headers.get("content-type", "").lower()
        self.is_stream = self.status == 200 and not kind.startswith("application/json")

    async def lines(self) -> AsyncGenerator[bytes]:
        """The body, as soon as each line is whole. A client can use no less, and a key is never cut."""
        held = bytearray()
        try:
            async for chunk in self._response.aiter_bytes():
                if end := max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1:
                    yield self._masked(bytes(held) + chunk[:end])
                    held.clear()
                held += chunk[end:]
        except httpx2.HTTPError as error:
            raise self._upstream.failure("upstream_broke_off", "broke off its answer", error) from None
        if held:
            yield self._masked(bytes(held))

    async def whole(self) -> bytes:
        return b"".join([part async for part in self.lines()])

    def _masked(self, text: bytes) -> bytes:
        return self._upstream.masked(text, is_error=self.status >= 400 or b'"error"' in text)
