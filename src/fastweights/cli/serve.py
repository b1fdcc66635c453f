"""`fastweights serve`: a memory behind OpenAI's chat API.

It is either a store, in front of a model that another server runs, or a folder that `read` wrote. Only the
folder needs torch, or anything else that the package fastweights-memory lacks.
"""

import os
from contextlib import ExitStack, closing, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from fastweights.cli.options import Device, Dtype, MixerCode, ModelMemoryCode, RuleCode, expand_home
from fastweights.common.errors import InputError, require
from fastweights.common.terminal import escaped, warn

if TYPE_CHECKING:
    from fastweights.agents.serve.app import Backend
    from fastweights.agents.serve.keys import Keys
    from fastweights.agents.serve.upstream import Upstream

_for_store = partial(Option, rich_help_panel="A store, for a model that another server runs")
_for_folder = partial(Option, rich_help_panel="A folder that read wrote, with its own model")
_ONLY_FOR_STORE = ("store", "remember", "tenant", "keys", "budget")
_ONLY_FOR_FOLDER = ("name", "queue", "model", "device", "dtype", "model_memory", "rule", "mixers")


def serve(
    context: Context,
    base_url: Annotated[
        str | None,
        _for_store(
            help="That server, such as http://127.0.0.1:11434/v1. Its key is $FASTWEIGHTS_UPSTREAM_KEY.",
            metavar="URL",
        ),
    ] = None,
    store: Annotated[
        Path,
        _for_store(
            help="The store's file.", metavar="FILE", envvar="FASTWEIGHTS_STORE", callback=expand_home
        ),
    ] = Path("memory.db"),
    remember: Annotated[bool, _for_store("--remember", help="Store each turn of the chats.")] = False,
    tenant: Annotated[
        str, _for_store(help="Whose memory, without --keys.", metavar="NAME", envvar="FASTWEIGHTS_TENANT")
    ] = "default",
    keys: Annotated[
        Path | None,
        _for_store(
            help='Serve each tenant in this TOML file, with lines such as ada = "KEY".',
            metavar="FILE",
            callback=expand_home,
        ),
    ] = None,
    budget: Annotated[
        int | None, _for_store(min=50, help="The most tokens to recall for a request.", show_default="1600")
    ] = None,
    memory: Annotated[
        Path | None, _for_folder(help="The memory's folder.", metavar="DIR", callback=expand_home)
    ] = None,
    name: Annotated[str, _for_folder(help="The model's name for clients.")] = "fastweights",
    queue: Annotated[int, _for_folder(min=0, help="How many requests may wait while one is answered.")] = 16,
    model: Annotated[
        str | None,
        _for_folder(help="A folder, or a Hugging Face name.", show_default="its own", callback=expand_home),
    ] = None,
    host: Annotated[str, Option(help="Where to listen. Any address but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None,
        Option(
            envvar="FASTWEIGHTS_API_KEY",
            help="What clients must send. Prefer the variable, as other users can see a command line.",
            metavar="KEY",
            show_default="for a store, a random one in STORE.keys",
        ),
    ] = None,
    embedder: Annotated[
        str | None,
        Option(
            help="What the memory is searched with: a folder, or a Hugging Face name. The memory keeps it.",
            metavar="NAME",
            show_default="its own; all-MiniLM-L6-v2 at first",
            callback=expand_home,
        ),
    ] = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    model_memory: ModelMemoryCode = None,
    rule: RuleCode = None,
    mixers: MixerCode = None,
) -> None:
    """Give a memory to any model that is served over OpenAI's API, or serve a folder that read wrote."""
    if (base_url is None) == (memory is None):
        raise InputError("there must be one model; give --base-url for a store, or --memory for a folder")
    if memory is None:
        _refuse_given(context, _ONLY_FOR_FOLDER, "is for --memory, and not for --base-url")
    else:
        _refuse_given(context, _ONLY_FOR_STORE, "is for --base-url, and not for --memory")
    if keys is not None:
        _refuse_given(context, ("tenant",), "cannot go with --keys, which names the tenants")
    require("the server", "starlette", "uvicorn", extra="serve")
    if memory is not None and not find_spec("torch"):
        raise InputError("--memory needs torch; install all of fastweights, or serve a store with --base-url")
    if not name.strip():
        raise InputError("--name is empty; give the name that clients will ask for")
    from fastweights.agents.serve.access import listen

    tenants = _given_keys(api_key, keys, tenant)
    with listen(host, port, has_keys=bool(tenants or base_url)) as socket, ExitStack() as stack:
        from fastweights.agents.assistant.endpoint import KEY_VARIABLE
        from fastweights.agents.serve.server import Server
        from fastweights.agents.serve.upstream import Upstream

        stack.enter_context(suppress(KeyboardInterrupt))
        if memory is None:
            upstream = Upstream(base_url or "", os.environ.get(KEY_VARIABLE) or None)
            upstream.check_is_not(socket.getsockname())
            backend = _proxy(stack, store, embedder, upstream, budget, remember, tenants or {"": tenant})
            served = f"{store} for {upstream.address}"
        else:
            from fastweights.cli.ask import open_for_questions
            from fastweights.cli.read import model_code
            from fastweights.ops import workload
            from fastweights.reader.serving.backend import Reading
            from fastweights.reader.serving.following import FollowingReader
            from fastweights.reader.serving.queueing import RequestQueue

            code = model_code(model_memory, rule, mixers)
            opened = open_for_questions(memory, model, code, device, dtype, embedder)
            # A server has no end, and an answer must not depend on how many came before it.
            workload.start_kernels()
            reader = stack.enter_context(closing(FollowingReader(opened)))
            reader.compile_kernels()
            backend = Reading(RequestQueue(reader, queue), name)
            served = f"{memory} as the model {name}"
        url = f"http://{f'[{host}]' if ':' in host else host}:{socket.getsockname()[1]}/v1"
        lines = [f"Serving {served} at {url} (Ctrl-C stops it)"]
        # Any user of this machine can reach loopback, so a store is never served without a key.
        if memory is None and not tenants:
            from fastweights.agents.serve.keys import own_keys

            tenants = own_keys(file := Path(f"{store}.keys"), tenant)
            lines.append(f"Clients must send the key of the tenant {tenant}, which is in {file}")
        print(*map(escaped, lines), sep="\n", flush=True)
        Server(backend, tenants).run([socket])


def _refuse_given(context: Context, names: tuple[str, ...], reason: str) -> None:
    """A variable may be set for other commands, so only the command line counts."""
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if option.name in names and source and source.name == "COMMANDLINE":
            raise InputError(f"{option.opts[0]} {reason}; leave it out")


def _given_keys(key: str | None, file: Path | None, tenant: str) -> "Keys":
    from fastweights.agents.assistant.endpoint import check_key
    from fastweights.agents.serve.keys import read_keys
    from fastweights.store.inputs import check_name

    check_name("--tenant", tenant)
    if key is not None and file is not None:
        raise InputError("--keys is given, and so is --api-key or FASTWEIGHTS_API_KEY; choose one")
    if key is not None:
        check_key("the key", key)
        return {key: tenant}
    if file is not None and not (keys := read_keys(file)):
        raise InputError(f'{file} has no key; add a line such as "ada" = "KEY"')
    return keys if file else {}


def _proxy(
    stack: ExitStack,
    file: Path,
    embedder: str | None,
    upstream: "Upstream",
    budget: int | None,
    remembers: bool,
    tenants: "Keys",
) -> "Backend":
    from fastweights.agents.assistant.recalling import USUAL_BUDGET
    from fastweights.agents.serve.proxy import Proxy
    from fastweights.store import AgentMemory

    if not (remembers or file.exists()):
        raise InputError(f"{file} does not exist; name the store with --store, or start one with --remember")
    store = stack.enter_context(AgentMemory(file, embedder=embedder))
    store.load_embedder()
    if not (remembers or {*tenants.values()} & {*store.tenants()}):
        warn(f"{file} has nothing for the tenants that are served; check --tenant or --keys")
    return Proxy(store, upstream, budget or USUAL_BUDGET, remembers)
