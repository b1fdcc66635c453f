"""`fastweights serve`: a memory behind OpenAI's chat API.

It is either a store, in front of a model that another server runs, or a folder that `read` wrote. Only the
folder needs torch, or anything else that the package fastweights-memory lacks.
"""

import os
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context

from fastweights.agents.assistant.endpoint import KEY_VARIABLE, check_key
from fastweights.agents.assistant.options import Budget
from fastweights.agents.assistant.recalling import USUAL_BUDGET
from fastweights.agents.serve.access import Keys, listen, own_keys, read_keys
from fastweights.agents.serve.upstream import Upstream
from fastweights.cli.ask import FOR_A_LOCAL_MODEL, Setup, open_for_questions, refuse_typed
from fastweights.cli.options import with_options
from fastweights.common.checks import Count, Within
from fastweights.common.errors import InputError, require
from fastweights.common.options import option
from fastweights.common.terminal import escaped, warn
from fastweights.store import AgentMemory
from fastweights.store.inputs import check_name

if TYPE_CHECKING:
    from fastweights.agents.serve.server import Backend

_ONLY_FOR_STORE = ("--store", "--tenant", "--remember", "--keys", "--budget")
_ONLY_FOR_FOLDER = ("--name", "--queue", "--model", *FOR_A_LOCAL_MODEL)

_for_store = partial(option, panel="With --base-url: a store, for a model that another server runs")
_for_folder = partial(option, panel="With --memory: a folder that read wrote, with its own model")


@dataclass(frozen=True, kw_only=True)
class _Serving:
    host: str = option("127.0.0.1", "Where to listen. Any address but loopback needs a key.")
    port: Annotated[int, Within(0, 65535)] = option(8000, "0 takes any free port.")
    api_key: str | None = option(
        None,
        "What clients must send. Prefer the variable, as other users can see a command line.",
        envvar="FASTWEIGHTS_API_KEY",
        metavar="KEY",
        shown="for a store, a random one in STORE.keys",
    )
    keys: Path | None = _for_store(
        None, 'A TOML file of tenants, with lines such as ada = "KEY".', metavar="FILE", path=True
    )
    remember: bool = _for_store(False, "Store each turn of the chats.")
    budget: Budget = _for_store(USUAL_BUDGET, "The most tokens to recall for a request.")
    name: str = _for_folder("fastweights", "The model's name for clients.")
    queue: Count = _for_folder(16, "How many requests may wait while one is answered.")


@with_options(but=["context"])
def serve(context: Context, setup: Setup, serving: _Serving) -> None:
    """Give a memory to any model that is served over OpenAI's API, or serve a folder that read wrote."""
    if (setup.base_url is None) == (setup.memory is None):
        raise InputError("there must be one model; give --base-url for a store, or --memory for a folder")
    if setup.memory is None:
        refuse_typed(context, _ONLY_FOR_FOLDER, "is for --memory, and not for --base-url; leave it out")
    else:
        refuse_typed(context, _ONLY_FOR_STORE, "is for --base-url, and not for --memory; leave it out")
    if serving.keys is not None:
        refuse_typed(context, ["--tenant"], "cannot go with --keys, which names the tenants; leave it out")
    require("the server", "starlette", "uvicorn", extra="serve")
    from fastweights.agents.serve.server import Server

    keys, host = _given_keys(serving, setup.tenant), serving.host
    with listen(host, serving.port, has_keys=bool(keys or setup.base_url)) as socket, ExitStack() as stack:
        stack.enter_context(suppress(KeyboardInterrupt))
        if setup.memory is None:
            backend, served = _of_store(stack, setup, serving, keys, socket.getsockname())
        else:
            backend, served = _of_folder(stack, setup.memory, setup, serving)
        url = f"http://{f'[{host}]' if ':' in host else host}:{socket.getsockname()[1]}/v1"
        lines = [f"Serving {served} at {url} (Ctrl-C stops it)"]
        # Any user of this machine can reach loopback, so a store is never served without a key.
        if setup.memory is None and not keys:
            keys = own_keys(file := Path(f"{setup.store}.keys"), setup.tenant)
            lines.append(f"Clients must send the key of the tenant {setup.tenant}, which is in {file}")
        print(*map(escaped, lines), sep="\n", flush=True)
        Server(backend, keys).run([socket])


def _given_keys(serving: _Serving, tenant: str) -> Keys:
    check_name("--tenant", tenant)
    if serving.api_key is not None:
        if serving.keys is not None:
            raise InputError("--keys is given, and so is --api-key or FASTWEIGHTS_API_KEY; choose one")
        check_key("the key", serving.api_key)
        return {serving.api_key: tenant}
    if serving.keys is None:
        return {}
    if not (keys := read_keys(serving.keys)):
        raise InputError(f'{serving.keys} has no key; add a line such as "ada" = "KEY"')
    return keys


def _of_store(
    stack: ExitStack, setup: Setup, serving: _Serving, keys: Keys, listening: tuple[str, int]
) -> tuple["Backend", str]:
    """The backend, and what it is in words."""
    from fastweights.agents.serve.proxy import Proxy

    upstream, file = Upstream(setup.base_url or "", os.environ.get(KEY_VARIABLE)), setup.store
    upstream.check_is_not(*listening[:2])
    if not (serving.remember or file.exists()):
        raise InputError(f"{file} does not exist; name the store with --store, or start one with --remember")
    store = stack.enter_context(AgentMemory(file, embedder=setup.embedder))
    store.load_embedder()
    if not serving.remember and set(store.tenants()).isdisjoint(keys.values() or [setup.tenant]):
        warn(f"{file} has nothing for the tenants that are served; check --tenant or --keys")
    return Proxy(store, upstream, serving.budget, serving.remember), f"{file} for {upstream.address}"


def _of_folder(stack: ExitStack, memory: Path, setup: Setup, serving: _Serving) -> tuple["Backend", str]:
    if not serving.name.strip():
        raise InputError("--name is empty; give the name that clients will ask for")
    from fastweights.ops import workload
    from fastweights.reader.serving.backend import FolderBackend
    from fastweights.reader.serving.following import FollowingReader

    opened = open_for_questions(memory, setup)
    # A server has no end, and an answer must not depend on how many came before it.
    workload.start_kernels()
    reader = stack.enter_context(closing(FollowingReader(opened)))
    reader.compile_kernels()
    return FolderBackend(reader, serving.name, serving.queue), f"{memory} as the model {serving.name}"
