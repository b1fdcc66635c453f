"""SmolLM2-135M with a memory, beside the plain model: the reader, the converted model, `ask` and `serve`."""

import json
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import ProxyHandler, Request, build_opener

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import fastweights as fw
from speed.cases import CHECKPOINTS, Bench, Case, Job, Missing, Rivals, Timing, peer, users_environment
from speed.commands import IMPORTS, command
from speed.models import decoding, prompt

BASE, CHAT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Write a very long story about this."
SYNC = """
import sys, fastweights as fw
memory = fw.AgentMemory(sys.argv[1]).tenant("a")
assert memory.sync(sys.argv[2]).added and memory.recall("Who saw it?") and "torch" not in sys.modules
"""


def loaded(name: str = BASE) -> PreTrainedModel:
    try:
        return AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    except OSError:
        raise Missing(f"hf download {name}") from None


def tokens(bench: Bench, count: int) -> torch.Tensor:
    return torch.tensor([AutoTokenizer.from_pretrained(BASE).encode(bench.text[: 10 * count])[:count]])


def reading(bench: Bench, kind: str, count: int) -> Rivals:
    model, ids = loaded(), tokens(bench, count)[0]

    def read() -> Timing:
        with (
            TemporaryDirectory() as folder,
            fw.Reader.open(Path(folder, "memory"), model, kind=kind) as reader,
        ):
            start = bench.clock()
            reader.read(ids.tolist())
            return Timing(bench.clock() - start)

    @torch.no_grad()
    def bare() -> None:
        """The least that reading can cost: each token once, in windows that do not overlap."""
        for inputs, targets in zip(ids[:-1].split(512), ids[1:].split(512), strict=True):
            F.cross_entropy(model(inputs[None], use_cache=False).logits[0], targets)

    return Rivals(read, bare, lambda seconds: f"{count / seconds:,.0f} tokens a second")


def syncing(bench: Bench, characters: int) -> Rivals:
    """From a fresh process to its first recall. The bare pass is timed on 2,048 tokens, and scaled up."""
    shutil.rmtree(folder := bench.out / "synced", ignore_errors=True)
    folder.mkdir()
    text = bench.file(characters).read_text("utf-8")
    for start in range(0, len(text), 20_000):
        (folder / f"part-{start // 20_000}.txt").write_text(text[start : start + 20_000], "utf-8")
    count, bare = len(AutoTokenizer.from_pretrained(BASE).encode(text)), reading(bench, "slots", 2048).theirs

    def ours() -> Timing:
        with TemporaryDirectory(dir=bench.out) as scratch:
            return bench.python("-c", SYNC, Path(scratch, "memory.db"), folder)

    def scaled() -> Timing:
        bare()  # The first pass is slower.
        start = bench.clock()
        bare()
        return Timing((bench.clock() - start) * count / 2048)

    return Rivals(ours, scaled, lambda seconds: f"{count / seconds:,.0f} tokens a second")


def converted(bench: Bench, use: Callable[..., Job], count: int) -> Rivals:
    ours, ids = fw.load_memory(loaded(), CHECKPOINTS / "smollm2-135m-titans"), tokens(bench, count)
    return Rivals(use(bench, ours, ids), use(bench, loaded(), ids))


@cache
def memory(bench: Bench) -> Path:
    shutil.rmtree(folder := bench.out / "chat-memory", ignore_errors=True)
    with fw.Reader.open(folder, loaded(CHAT)) as reader:
        reader.read(bench.text[:2000], source="text")
        reader.ask(QUESTION, max_new_tokens=1)  # This indexes the passages.
    return folder


def starting(bench: Bench, line: str) -> Rivals:
    ours = command(bench, line + " --memory {new}", 200, memory(bench))
    return Rivals(ours, partial(bench.python, "-c", IMPORTS["transformers"]))


@contextmanager
def serving(bench: Bench, count: int) -> Iterator[Rivals]:
    peer("uvicorn", "'fastweights[serve]'")
    folder, messages = memory(bench), [{"role": "user", "content": QUESTION}]
    arguments = [sys.executable, "-m", "fastweights", "serve", "--memory", str(folder), "--port", "0"]
    body = dict(model="fastweights", messages=messages, stream=True, min_score=0, max_tokens=count)
    start = time.perf_counter()
    with subprocess.Popen(arguments, env=users_environment(), stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://\S+", server.stdout.readline())[0] + "/chat/completions"
            ready = f"it listens after {time.perf_counter() - start:.1f} s"
            request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})

            def by_the_wall(job: Job) -> Timing:
                """The server's work is on no clock of this process."""
                start = time.perf_counter()
                job()
                return Timing(time.perf_counter() - start)

            def stream() -> None:
                with build_opener(ProxyHandler({})).open(request) as response:
                    assert response.read().endswith(b"[DONE]\n\n")

            with fw.Reader.open(folder, read_only=True) as reader:
                chat = partial(reader.chat, messages, min_score=0, max_new_tokens=count)
                yield Rivals(partial(by_the_wall, stream), partial(by_the_wall, chat), lambda _: ready)
        finally:
            server.terminate()


def cases(bench: Bench) -> Iterator[Case]:
    once = dict(repeats=1, warm_up=False)
    for kind, count in [("slots", bench.size(256)), ("slots", bench.size(2048)), ("mlps", bench.size(512))]:
        prepare = partial(reading, bench, kind, count)
        yield Case(f"reader, {kind}", f"{count} tokens", "the base's one pass", prepare, **once)
    prepare = partial(syncing, bench, size := bench.size(1_000_000))
    yield Case("sync and recall", f"{size} characters", "the base's one pass", prepare, target=0.1, **once)
    for name, use, usual in [("prompt", prompt, 2048), ("decoded token", partial(decoding, tokens=16), 1024)]:
        for count in (bench.size(128), bench.size(usual)):
            prepare = partial(converted, bench, use, count)
            yield Case(f"converted model, {name}", f"{count} tokens", "its base", prepare, repeats=1)
    for line in ("read {text}", "ask Who? --tokens 1 --min-score 0", "chat", "forget text", "revisions log"):
        prepare = partial(starting, bench, line)
        yield Case(f"start, {line.split()[0]}", "the least", "importing transformers", prepare, **once)
    for count in (1, bench.size(32)):
        prepare = partial(serving, bench, count)
        yield Case("serve", f"{count} streamed tokens", "reader.chat", prepare, repeats=2)
