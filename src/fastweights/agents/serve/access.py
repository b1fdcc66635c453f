"""Where the server listens, and whom it answers.

With keys, whoever sends one. Without any, only programs on this machine, and not the web pages that its
browser shows. A page can post to loopback, but its request then has an `Origin`. It can also point its own
name at 127.0.0.1 (DNS rebinding), but its request then has that name as its `Host`.

A file of keys is TOML, with a line such as `ada = "KEY"` or `ada = ["KEY", "OTHER"]` for each tenant. No
message quotes the file, since a key that was put in a name's place would then be in a log.
"""

import errno
import hmac
import json
import re
import secrets
import socket
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path

from fastweights.agents.assistant.endpoint import check_key, is_loopback
from fastweights.agents.serve.errors import ApiError
from fastweights.common.errors import InputError, first_line
from fastweights.common.files import alone_in, write_whole
from fastweights.common.terminal import warn
from fastweights.store.inputs import check_name

Keys = dict[str, str]  # By a key, its tenant.

_SHORTEST = 16
_EXAMPLE = 'give each tenant one line, such as "ada" = "KEY"'


def listen(host: str, port: int, has_keys: bool) -> socket.socket:
    """A listening socket. Port 0 is any free one."""
    if not (has_keys or is_loopback(host)):
        raise InputError(
            f"other machines could read the memory at --host {host!r}, so it needs a key; set "
            "FASTWEIGHTS_API_KEY, or leave --host out"
        )
    address = "127.0.0.1" if host.lower() == "localhost" else host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((address, port), family=family)
    except (OSError, TypeError) as error:  # TypeError is for a name that cannot be encoded.
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise InputError(f"port {port} is in use; stop what uses it, or choose another --port") from None
        raise InputError(f"cannot listen on {host} ({first_line(error)}); check --host and --port") from None


def admitted(headers: Mapping[str, str], keys: Keys) -> str:
    """The tenant of a request with these `headers`, if it may be answered. Without `keys` it is ""."""
    if keys:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        owners = [keys[key] for key in keys if hmac.compare_digest(given.strip().encode(), key.encode())]
        if not (owners and scheme.lower() == "bearer"):
            raise ApiError(401, "invalid_api_key", "the key is missing or wrong; send it as a Bearer token")
        return owners[0]
    host = re.fullmatch(r"(?:\[(.+)\]|([^:]+))(?::\d+)?", headers.get("host", ""))
    if not host or not is_loopback(host[1] or host[2]):
        raise ApiError(403, "forbidden_host", "a server without a key answers only as localhost; give it one")
    if "origin" in headers:
        raise ApiError(403, "forbidden_origin", "a server without a key answers no web page; give it a key")
    return ""


def read_keys(file: Path) -> Keys:
    try:
        entries = tomllib.loads(file.read_text("utf-8-sig"))
    except FileNotFoundError:
        raise InputError(f"{file} does not exist; name a file of keys with --keys") from None
    except UnicodeError:
        raise InputError(f"{file} is not UTF-8; save it as that") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        place = "".join(re.findall(r" \(at [\w ,]+\)$", str(error)))
        raise InputError(f"{file} is not valid TOML, or repeats a tenant{place}; {_EXAMPLE}") from None
    keys: Keys = {}
    for number, (tenant, given) in enumerate(entries.items(), 1):
        check_name(f"the name of tenant {number} in {file}", tenant)
        name = f"a key of tenant {number} in {file}"
        for key in given if given and isinstance(given, list) else [given]:
            if not isinstance(key, str):
                raise InputError(f"{name} is not a text, or the name has a dot and no quotes; {_EXAMPLE}")
            check_key(name, key)
            if len(key) < _SHORTEST:
                raise InputError(f"{name} has under {_SHORTEST} characters; make it too long to guess")
            if keys.setdefault(key, tenant) != tenant:
                raise InputError(f"{name} is an earlier tenant's too; give each tenant its own")
    if keys and sys.platform != "win32" and file.is_file() and file.stat().st_mode & 0o006:
        warn(f"every user of this machine can open {file}; make it private with chmod 600")
    return keys


def own_keys(file: Path, tenant: str) -> Keys:
    """The keys of `tenant` alone. If it has none, a random one is added to `file`, which may be new."""
    with alone_in(file.parent):
        keys = read_keys(file) if file.exists() else {}
        if tenant not in keys.values():
            # The store masks a key of this shape, should a user ever paste it into a chat.
            keys[key := f"sk-{secrets.token_hex(24)}"] = tenant
            earlier = file.read_text("utf-8-sig") if file.exists() else ""
            name = json.dumps(tenant, ensure_ascii=False).replace("\x7f", r"\u007f")
            write_whole(file, f'{earlier.rstrip()}\n{name} = "{key}"\n'.lstrip().encode(), private=True)
    return {key: tenant for key, owner in keys.items() if owner == tenant}
