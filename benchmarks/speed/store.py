"""The agent memory: from Python, as LangGraph's store, by its commands and over MCP.

Items are runs of 8 to 40 words of the text, and queries have 10. Embedding 100,000 items would take too long,
so only the first 8,000 are real. Each of the others joins halves of two of those, and its vector is their
normalised sum. The stores are kept in the output folder, and the rows work on copies.

No query is asked twice.
"""

import json
import os
import random
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import count, islice, product, repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

import fastweights as fw
from fastweights.store import Tenant
from fastweights.store.embedding import DEFAULT_EMBEDDER, Embedder, exported
from fastweights.store.embedding.files import ModelFiles
from fastweights.store.sqlite import schema
from fastweights.store.texts.passages import document_entries
from speed.cases import Bench, Case, Job, Rivals, Timing, peer, users_environment

REAL, CALLS = 8000, 100
# By its name, a tenant's file and its name there.
TENANTS = {"small": ("alone", "small"), "beside": ("shared", "small"), "large": ("shared", "large")}
EMBED_ONCE = "from fastweights.store.embedding import *; Embedder.of(DEFAULT_EMBEDDER)(['Who saw it?'])"


@cache
def embedder() -> Embedder:
    return Embedder.of(DEFAULT_EMBEDDER)


def passages(bench: Bench, shortest: int, longest: int, seed: str) -> Iterator[str]:
    words, rng = bench.text.split(), random.Random(seed)
    while True:
        start = rng.randrange(len(words) - longest)
        yield " ".join(words[start : start + rng.randint(shortest, longest)])


def size(bench: Bench, tenant: str) -> int:
    return bench.size(100_000 if tenant == "large" else 1000)


def write_lines(file: Path, texts: Iterable[str]) -> Path:
    """Events ten minutes apart, of which a third have labels."""
    with file.open("w") as output:
        for n, text in enumerate(texts):
            labels = {} if n % 3 else {"tags": [f"t{n % 7}"], "metadata": {"n": n}}
            print(json.dumps({"id": str(n), "text": text, "created": 1.6e9 + 600 * n, **labels}), file=output)
    return file


def filled(bench: Bench, name: str) -> Path:
    tenants = ["small", "large"] if name == "shared" else ["small"]
    about = f"{'books' if bench.data else 'help'}-{size(bench, tenants[-1])}-v{schema.VERSION}"
    if (file := bench.out / f"store-{about}.db").exists():
        return file
    real = list(islice(passages(bench, 8, 40, "items"), min(REAL, size(bench, tenants[-1]))))
    vectors, rng = dict(zip(real, embedder()(real), strict=True)), random.Random(0)
    while len(vectors) < size(bench, tenants[-1]):
        one, two = rng.sample(real, 2)
        head, tail = one.split(), two.split()
        vectors.setdefault(
            " ".join(head[: len(head) // 2] + tail[len(tail) // 2 :]), vectors[one] + vectors[two]
        )

    def looked_up(texts: list[str]) -> list[np.ndarray]:
        return [vectors[text] if text in vectors else embedder()([text])[0] for text in texts]

    with TemporaryDirectory(dir=bench.out) as folder:
        fw.AgentMemory(draft := Path(folder, "store.db"), embedder=embedder()).close()
        with fw.AgentMemory(draft, embedder=looked_up) as store:
            for tenant in tenants:
                lines = write_lines(Path(folder, "items.jsonl"), islice(vectors, size(bench, tenant)))
                store.tenant(tenant).import_file(lines, keep_secrets=True)
        return draft.replace(file)


@contextmanager
def copied(bench: Bench, tenant: str) -> Iterator[Path]:
    """A copy of the tenant's file, which is on the disk, so that no row waits for that."""
    with TemporaryDirectory(dir=bench.out) as folder:
        file = Path(shutil.copy(filled(bench, TENANTS[tenant][0]), folder))
        with file.open("rb+") as handle:
            os.fsync(handle.fileno())
        yield file


@contextmanager
def opened(bench: Bench, tenant: str, warm: bool = True, **options) -> Iterator[Tenant]:
    with copied(bench, tenant) as file, fw.AgentMemory(file, embedder=embedder(), **options) as store:
        memory = store.tenant(TENANTS[tenant][1])
        for _ in range(2 * warm):  # The first search reads the vectors, and the second rounds them.
            memory.recall("Who?", strengthen=False)
        yield memory


def calls(
    bench: Bench, call: Callable, arguments: Iterator, percentile: int = 50, number: int = CALLS
) -> Job:
    """A job that makes a number of calls, and gives a percentile of their times."""

    def job() -> Timing:
        times = []
        for argument in islice(arguments, number):
            start = bench.clock()
            call(argument)
            times.append(bench.clock() - start)
        return Timing(float(np.percentile(times, percentile)))

    return job


# From Python


@contextmanager
def beside_embedding(
    bench: Bench, tenant: str, call: Callable[[Tenant, str], object], words: tuple[int, int]
):
    with opened(bench, tenant) as memory:
        sides = partial(call, memory), lambda text: embedder()([text])
        yield Rivals(*(calls(bench, side, passages(bench, *words, "calls"), 95) for side in sides))


@contextmanager
def beside_small(bench: Bench, tenant: str, job: Callable[[Tenant], Job], full: bool = False):
    """`full` leaves the tenants no room."""
    with ExitStack() as stack:
        jobs = []
        for name in (tenant, "small"):
            tiers = {"episodic": {"capacity": size(bench, name)}} if full else {}
            jobs.append(job(stack.enter_context(opened(bench, name, tiers=tiers))))
        yield Rivals(*jobs)


@contextmanager
def first_recall(bench: Bench, tenant: str):
    def recall() -> None:
        with fw.AgentMemory(file, embedder=embedder()) as store:
            store.tenant(TENANTS[tenant][1]).recall("Who saw the whale?")

    with copied(bench, tenant) as file:
        yield Rivals(recall, file.read_bytes)


@contextmanager
def exporting(bench: Bench, tenant: str):
    with opened(bench, tenant, warm=False) as memory, TemporaryDirectory(dir=bench.out) as folder:
        file = Path(folder, "export.jsonl")
        yield Rivals(
            partial(memory.export_file, file), lambda: [json.dumps(json.loads(line)) for line in file.open()]
        )


@contextmanager
def graph(bench: Bench, keys: int, call: Callable[[object, str], object]):
    """The rival has the same embedder, and no file."""
    peer("langgraph", "langgraph")
    from langgraph.store.memory import InMemoryStore

    from fastweights.store.langgraph import LangGraphStore

    index = dict(dims=384, embed=lambda texts: embedder()(list(texts)).tolist(), fields=["text"])
    with opened(bench, "small", warm=False) as memory:
        stores = LangGraphStore(memory), InMemoryStore(index=index)
        for store in stores:
            for key, text in zip(range(keys), passages(bench, 4, 12, "values"), strict=False):
                store.put(("notes", str(key % 5)), str(key), {"text": text})
        yield Rivals(
            *(
                calls(bench, partial(call, store), passages(bench, 10, 10, "calls"), number=20)
                for store in stores
            )
        )


# Embedding a folder


def documents(bench: Bench, number: int) -> list[str]:
    """Markdown files, whose sections have from 10 to 400 words."""
    rng, words = random.Random(0), passages(bench, 400, 400, "documents")

    def section(place: int) -> str:
        return f"## Part {place}\n\n{' '.join(next(words).split()[: round(10 * 40 ** rng.random())])}"

    return ["\n\n".join(map(section, range(rng.randint(1, 12)))) for _ in range(number)]


@cache
def fastembed(folder: Path, threads: int):
    """With the store's own ONNX file and its length."""
    library, files = peer("fastembed", "fastembed"), ModelFiles(DEFAULT_EMBEDDER)
    folder.mkdir(exist_ok=True)
    shutil.copyfile(exported.find_export(files), folder / "model.onnx")
    shutil.copyfile(files.path("tokenizer.json"), folder / "tokenizer.json")
    config = files.json("tokenizer_config.json") | {"model_max_length": 256}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return library.TextEmbedding(DEFAULT_EMBEDDER, threads=threads, specific_model_path=str(folder))


@contextmanager
def embedding(bench: Bench, number: int, way: str, **options: int):
    """The rival is given all passages at once, and stores nothing."""
    threads = 1 if bench.cpu_time else exported.THREADS  # The rival's threads spin while they wait.
    model, files = fastembed(bench.out / "fastembed", threads), documents(bench, number)
    names = [f"{place}.md" * (way == "sync") for place in range(number)]
    texts = [entry["text"] for each in zip(files, names, strict=True) for entry in document_entries(*each)]
    (synced := bench.out / f"documents-{number}").mkdir(exist_ok=True)
    for place, file in enumerate(files):
        (synced / f"{place}.md").write_text(file, "utf-8")
    np.testing.assert_allclose(list(model.embed(texts[:4])), embedder()(texts[:4]), atol=2e-6)

    def store_them() -> None:
        with (
            TemporaryDirectory(dir=bench.out) as folder,
            fw.AgentMemory(Path(folder, "store.db"), embedder=embedder()) as store,
        ):
            if way == "import_file":
                store.tenant("a").import_file(write_lines(Path(folder, "items.jsonl"), texts))
            if way == "sync":
                store.tenant("a").sync(synced)
            for file in files if way == "remember_document" else ():
                store.tenant("a").remember_document(file)

    with patch.object(exported, "THREADS", threads):
        yield Rivals(
            partial(embedder(), texts) if way == "vectors alone" else store_them,
            lambda: list(model.embed(texts, **options)),
            lambda seconds: f"{len(texts) / seconds:,.0f} passages a second",
        )


# The commands, and MCP


@contextmanager
def command(bench: Bench, tenant: str, words: list[str], baseline: str):
    with copied(bench, tenant) as file:
        ids = map(str, count())

        def job() -> Timing:
            line = (word.format(id=next(ids), folder=file.parent) for word in words)
            return bench.command("memory", *line, "--store", file, "--tenant", TENANTS[tenant][1])

        yield Rivals(job, partial(bench.python, "-c", baseline))


@contextmanager
def served(file: Path, tenant: str) -> Iterator[Callable[..., None]]:
    """A function that calls a tool of a fresh server."""
    mcp = peer("mcp", "'fastweights[mcp]'")
    from anyio.from_thread import start_blocking_portal

    def call(tool: str, **arguments: object) -> None:
        if (result := portal.call(client.call_tool, tool, arguments)).is_error:
            raise RuntimeError(result.content)

    line = ["-m", "fastweights", "memory", "serve", "--store", str(file), "--tenant", TENANTS[tenant][1]]
    server = mcp.StdioServerParameters(command=sys.executable, args=line, env=users_environment())
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(mcp.Client(server)) as client:
        yield call


@contextmanager
def mcp_start(bench: Bench, tenant: str):
    def job() -> Timing:
        start = time.perf_counter()
        with served(file, tenant) as call:
            call("recall", query="Who saw the whale?")
            return Timing(time.perf_counter() - start)

    with copied(bench, tenant) as file:
        yield Rivals(job, partial(replace(bench, cpu_time=False).python, "-c", "import mcp.server"))


@contextmanager
def mcp_calls(bench: Bench, tenant: str, tool: str, argument: str):
    """By the wall clock, as the server is another process."""
    bench = replace(bench, cpu_time=False)
    with copied(bench, tenant) as file, served(file, tenant) as call, opened(bench, tenant) as memory:
        sides = lambda text: call(tool, **{argument: text}), getattr(memory, tool)
        yield Rivals(*(calls(bench, side, passages(bench, 10, 10, "calls"), number=30) for side in sides))


RECALLS = {
    "recall by tag": lambda memory, query: memory.recall(query, tags="t1"),
    "recall by range": lambda memory, query: memory.recall(query, where={"n": {"$gt": 500}}),
    "recall of a time": lambda memory, query: memory.recall(f"{query} in September 2020"),
}
LISTINGS = {
    "items": lambda memory: memory.items(limit=20, newest_first=True),
    "items by tag": lambda memory: memory.items(limit=20, tags="t1"),
    "stats": Tenant.stats,
}
GRAPH_CALLS = {
    "put": lambda store, text: store.put(("notes", "0"), text, {"text": text}),
    "search": lambda store, text: store.search(("notes",), query=text),
}
COMMANDS = {
    "search": (["search", "Who saw the whale?"], EMBED_ONCE),
    "add": (["add", "Note {id} is on the whale."], EMBED_ONCE),
    "list": (["list", "--tag", "t1"], "import numpy, typer"),
    "forget": (["forget", "{id}"], "import numpy, typer"),
}


def cases(bench: Bench) -> Iterator[Case]:
    def case(name: str, text: str, rival: str, prepare: Callable, *arguments: object, **options) -> Case:
        options = dict(repeats=3, warm_up=False) | options
        return Case(f"store, {name}", text, rival, partial(prepare, bench, *arguments), **options)

    items = {tenant: f"{size(bench, tenant):,} items" for tenant in TENANTS}
    items["beside"] += f" beside {size(bench, 'large'):,}"
    alone = "embedding its text"
    for tenant in ("small", "large"):
        text = items[tenant]
        yield case("recall, 95%", text, alone, beside_embedding, tenant, Tenant.recall, (10, 10), target=3)
        yield case(
            "remember, 95%", text, alone, beside_embedding, tenant, Tenant.remember, (8, 40), repeats=1
        )
        yield case("first recall", text, "reading the file", first_recall, tenant)
        yield case("export_file", text, "its JSON, read and written", exporting, tenant, repeats=1)
        for name, (words, baseline) in COMMANDS.items():
            rival = "embedding one text" if baseline == EMBED_ONCE else "importing numpy and typer"
            yield case(f"memory {name}", text, rival, command, tenant, words, baseline, repeats=2)
        yield case("MCP, first answer", text, "importing mcp", mcp_start, tenant, repeats=2)
        for tool, argument in {"recall": "query", "remember": "text"}.items():
            yield case(
                f"MCP, {tool}", text, "the same in Python", mcp_calls, tenant, tool, argument, repeats=1
            )
    for name, call in RECALLS.items():
        yield case(
            f"{name}, 95%", items["large"], alone, beside_embedding, "large", call, (10, 10), repeats=1
        )

    def forgetting(memory: Tenant) -> Job:
        return calls(bench, memory.forget, map(str, count(0, 7)), number=20)

    def evicting(memory: Tenant) -> Job:
        return calls(bench, memory.remember, passages(bench, 8, 40, "calls"), number=20)

    small = f"{items['small']} alone"
    for tenant in ("beside", "large"):
        yield case("forget", items[tenant], small, beside_small, tenant, forgetting, target=3, repeats=5)
        yield case("remember and evict", items[tenant], small, beside_small, tenant, evicting, True)
    for name, listing in LISTINGS.items():
        job = lambda memory, listing=listing: calls(bench, listing, repeat(memory), number=5)  # noqa: E731
        yield case(name, items["large"], small, beside_small, "large", job)
    for keys, (name, call) in product((bench.size(20), bench.size(500)), GRAPH_CALLS.items()):
        yield case(f"LangGraph, {name}", f"{keys} keys", "InMemoryStore", graph, keys, call)
    for number, way in product(
        (bench.size(3), bench.size(20)), ("vectors alone", "import_file", "remember_document", "sync")
    ):
        yield case(
            f"embedding, {way}",
            f"{number} documents",
            "fastembed",
            embedding,
            number,
            way,
            target=1,
            repeats=2,
        )
    text, tuned = f"{bench.size(20)} documents", partial(embedding, batch_size=4)
    yield case("embedding, beside small batches", text, "fastembed", tuned, bench.size(20), "vectors alone")
