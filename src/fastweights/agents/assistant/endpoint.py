"""A server with OpenAI's chat API: how a request to it is made, and what its replies hold.

`served` calls one for an `Assistant`, and `serve.upstream` for other programs. A request has no header but
those made here, and follows no redirect. So the key and the recalled text go to this address alone.
"""

import json
import re
from contextlib import suppress
from ipaddress import ip_address
from typing import Any, NamedTuple, Self
from urllib.parse import quote

import httpx2

from fastweights.agents.assistant.recalling import text_of
from fastweights.common.errors import InputError, first_line

KEY_VARIABLE = "FASTWEIGHTS_UPSTREAM_KEY"  # Only the commands read it.

_CONNECT_SECONDS = 10
_IDLE_SECONDS = 2  # Servers close a connection that has been idle for 5, and a request then could be lost.
# A shorter key may be a word, such as "ollama", that an answer can have too. So only errors are masked then.
_UNMISTAKABLE = 16


class Endpoint:
    """`address` is `base_url` without its query, which may hold a secret."""

    def __init__(self, base_url: str, key: str | None) -> None:
        try:
            self.url = url = httpx2.URL(base_url)
            is_valid = url.scheme in ("http", "https") and url.host and 0 < (url.port or 80) < 2**16
        except (httpx2.InvalidURL, UnicodeError, TypeError):
            is_valid = False
        if not is_valid:
            raise InputError("the base URL is not a web address; give one such as http://127.0.0.1:11434/v1")
        if url.userinfo:
            raise InputError(
                f"the base URL has a user's name or a password; give the key as api_key, or in {KEY_VARIABLE}"
            )
        self.address, self.key = str(url.copy_with(query=None, fragment=None)).rstrip("/"), key or ""
        # A compressed stream may be held back until a block is full.
        self._headers = {"Accept-Encoding": "identity"}
        self._headers |= {"Content-Type": "application/json", "User-Agent": "fastweights"}
        if self.key:
            check_key(f"api_key or {KEY_VARIABLE}", self.key)
            self._headers["Authorization"] = f"Bearer {key}"

    def client_options(self) -> dict[str, Any]:
        """For an HTTPX2 client, which is to `send` each `request`."""
        return dict(
            # A model may think for any time. Its caller decides when to give up, and that ends the call.
            timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=_IDLE_SECONDS),
            trust_env=not is_loopback(self.url.host),  # Memories for a local model must not go to HTTP_PROXY.
        )

    def request(self, route: str, body: bytes | None = None) -> httpx2.Request:
        """A POST of `body`, or else a GET. One that a client built would carry another call's cookies."""
        url = httpx2.URL(f"{self.address}/{quote(route, safe='/:@')}", query=self.url.query or None)
        return httpx2.Request("GET" if body is None else "POST", url, headers=self._headers, content=body)

    def masked(self, text: bytes, is_error: bool = True) -> bytes:
        if self.key and (is_error or len(self.key) >= _UNMISTAKABLE):
            in_json = json.dumps(self.key)[1:-1]
            for spelling in (self.key, in_json, in_json.replace("/", r"\/")):
                text = text.replace(spelling.encode(), b"[masked-key]")
        return text

    def cause(self, error: Exception) -> str:
        """Why a request failed. HTTPX2 quotes a malformed reply, which may have the key in it."""
        return self.masked((first_line(error) or type(error).__name__).encode(errors="replace")).decode()


class Part(NamedTuple):
    """What a completion, or one event of its stream, has of the first choice."""

    text: str = ""
    thinks: bool = False
    calls_tool: bool = False
    finish_reason: str | None = None
    usage: dict[str, Any] | None = None
    error: Any = None
    is_last: bool = False

    @classmethod
    def of(cls, data: bytes) -> Self:
        """What is not in OpenAI's shape holds nothing."""
        with suppress(ValueError, TypeError, AttributeError, RecursionError):
            completion = json.loads(data)
            choice: Any = next(
                (each for each in completion.get("choices") or () if not each.get("index")), {}
            )
            said = choice.get("delta") or choice.get("message") or {}
            return cls(
                text=text_of(said.get("content") or said.get("refusal")),
                thinks=bool(said.get("reasoning_content") or said.get("reasoning")),
                calls_tool=bool(said.get("tool_calls") or said.get("function_call")),
                finish_reason=choice.get("finish_reason"),
                usage=dict(completion.get("usage") or {}),
                error=completion.get("error"),
                is_last=bool(choice.get("finish_reason") or choice.get("message")),
            )
        return cls(is_last=data == b"[DONE]")


def is_stream(response: httpx2.Response) -> bool:
    """Not every server calls its stream text/event-stream."""
    kind = response.headers.get("content-type", "").lower()
    return response.status_code == 200 and not kind.startswith("application/json")


def check_key(name: str, key: str) -> None:
    """Refuses what cannot be sent in a header."""
    if not (isinstance(key, str) and re.fullmatch(r"[!-~]+", key)):
        raise InputError(f"{name} is empty, or has a space or a character beyond ASCII; choose another")


def is_loopback(host: str) -> bool:
    """No name is looked up, as its answer could change."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
