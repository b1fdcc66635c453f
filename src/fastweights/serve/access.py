"""Where the server listens, and whom it answers.

With a key, whoever sends the key. Without one, only programs on this machine, and not the web pages that its
browser shows. A page can post to loopback, but its request then has an `Origin`. It can also point its own
name at 127.0.0.1 (DNS rebinding), but its request then has that name as its `Host`.
"""

import errno
import hmac
import os
import re
import socket
from collections.abc import Mapping
from ipaddress import ip_address

from fastweights.common.errors import InputError
from fastweights.serve.protocol import ApiError


def listen(host: str, port: int, key: str | None) -> socket.socket:
    """A listening socket, if `key` is good enough for `host`. Port 0 is any free one."""
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise InputError("the key is empty, or has a space or a character beyond ASCII; choose another")
    if key is None and not _is_loopback(host):
        raise InputError(
            f"other machines could read the memory at --host {host!r}, so it needs a key; set "
            "FASTWEIGHTS_API_KEY, or leave --host out"
        )
    address = "127.0.0.1" if host.lower() == "localhost" else host
    try:
        return socket.create_server(
            (address, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, TypeError) as error:  # TypeError is for a name that cannot be encoded.
        number = getattr(error, "errno", None) or 0
        if number == errno.EADDRINUSE:
            raise InputError(f"port {port} is in use; stop what uses it, or choose another --port") from None
        reason = os.strerror(number) if number > 0 else "no such name"
        raise InputError(
            f"cannot listen on {host}, port {port} ({reason}); check --host and --port"
        ) from None


def check_access(headers: Mapping[str, str], key: str | None) -> None:
    """Refuses a request with these `headers`, whose names are in lower case, unless it may be answered."""
    if key is not None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if not (hmac.compare_digest(given.strip().encode(), key.encode()) and scheme.lower() == "bearer"):
            raise ApiError(
                401, "invalid_api_key", "the key is missing or wrong; send Authorization: Bearer KEY"
            )
        return
    host = re.fullmatch(r"(?:\[(.+)\]|([^:]+))(?::\d+)?", headers.get("host", ""))
    if not host or not _is_loopback(host[1] or host[2]):
        raise ApiError(
            403, "forbidden_host", "a server without a key answers only as localhost; give it a key"
        )
    if "origin" in headers:
        raise ApiError(403, "forbidden_origin", "a server without a key answers no web page; give it a key")


def _is_loopback(host: str) -> bool:
    """No name is looked up, as its answer could change."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
