"""Where the server listens, and whom it answers.

With keys, whoever sends one. Without any, only programs on this machine, and not the web pages that its
browser shows. A page can post to loopback, but its request then has an `Origin`. It can also point its own
name at 127.0.0.1 (DNS rebinding), but its request then has that name as its `Host`.
"""

import errno
import hmac
import os
import re
import socket
from collections.abc import Mapping

from fastweights.agents.assistant.endpoint import is_loopback
from fastweights.agents.serve.errors import ApiError
from fastweights.agents.serve.keys import Keys
from fastweights.common.errors import InputError


def listen(host: str, port: int, has_keys: bool) -> socket.socket:
    """A listening socket. Port 0 is any free one."""
    if not (has_keys or is_loopback(host)):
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


def admitted(headers: Mapping[str, str], keys: Keys) -> str:
    """The tenant of a request with these `headers`, if it may be answered. Without `keys` it is ""."""
    if keys:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        owners = [keys[key] for key in keys if hmac.compare_digest(given.strip().encode(), key.encode())]
        if not (owners and scheme.lower() == "bearer"):
            raise ApiError(
                401, "invalid_api_key", "the key is missing or wrong; send Authorization: Bearer KEY"
            )
        return owners[0]
    host = re.fullmatch(r"(?:\[(.+)\]|([^:]+))(?::\d+)?", headers.get("host", ""))
    if not host or not is_loopback(host[1] or host[2]):
        raise ApiError(
            403, "forbidden_host", "a server without a key answers only as localhost; give it a key"
        )
    if "origin" in headers:
        raise ApiError(403, "forbidden_origin", "a server without a key answers no web page; give it a key")
    return ""
