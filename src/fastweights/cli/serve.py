"""`fastweights serve`: a memory that `read` wrote, behind OpenAI's chat API."""

from contextlib import closing, suppress
from importlib.util import find_spec
from typing import Annotated

from typer import Option

from fastweights.cli.ask import Embedder, open_for_questions
from fastweights.cli.options import BaseModel, Device, Dtype, Memory, MixerCode, ModelMemoryCode, RuleCode
from fastweights.cli.read import model_code
from fastweights.common.errors import InputError
from fastweights.common.terminal import escaped


def serve(
    memory: Memory,
    host: Annotated[str, Option(help="Where to listen. Any address but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None,
        Option(
            envvar="FASTWEIGHTS_API_KEY",
            help="What clients must send. Prefer the variable, as other users can see a command line.",
            metavar="KEY",
        ),
    ] = None,
    name: Annotated[str, Option(help="The model's name for clients.")] = "fastweights",
    queue: Annotated[int, Option(min=0, help="How many requests may wait while one is answered.")] = 16,
    model: BaseModel = None,
    embedder: Embedder = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    model_memory: ModelMemoryCode = None,
    rule: RuleCode = None,
    mixers: MixerCode = None,
) -> None:
    """Answer questions about what a memory has read, over OpenAI's chat completions API."""
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise InputError("the server needs Starlette and Uvicorn; run pip install 'fastweights[serve]'")
    if not name.strip():
        raise InputError("--name is empty; give the name that clients will ask for")
    from fastweights.serve.access import listen

    with listen(host, port, api_key) as socket:
        from fastweights.ops import workload
        from fastweights.serve.following import FollowingReader
        from fastweights.serve.queueing import RequestQueue
        from fastweights.serve.server import Server

        code = model_code(model_memory, rule, mixers)
        opened = open_for_questions(memory, model, code, device, dtype, embedder)
        # A server has no end, and an answer must not depend on how many came before it.
        workload.start_kernels()
        with closing(FollowingReader(opened)) as reader, suppress(KeyboardInterrupt):
            reader.compile_kernels()
            server = Server(RequestQueue(reader, queue), name, api_key)
            url = f"http://{f'[{host}]' if ':' in host else host}:{socket.getsockname()[1]}/v1"
            print(escaped(f"Serving {memory} as the model {name} at {url} (Ctrl-C stops it)"), flush=True)
            server.run([socket])
