"""What `serve` adds to the first token of a long chat, beside one recall of its last message.

The server is a process of its own, and the upstream is a thread that answers at once. Each chat is sent to
both, and the difference is taken. That is by the wall clock, or else the server's own CPU time.
"""

import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path
from statistics import median
from threading import Thread

from speed.cases import Bench, Case, Rivals, Timing, users_environment
from speed.store import TENANTS, calls, copied, opened, passages, size

REQUESTS, KEY = 20, "benchmark"
STREAM = b'data: {"choices": [{"delta": {"content": "Yes."}, "finish_reason": "stop"}]}\n\ndata: [DONE]\n\n'


class Instant(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Content-Length", str(len(STREAM)))
        self.end_headers()
        self.wfile.write(STREAM)

    def log_message(self, *_: object) -> None:
        pass


def first_token(connection: HTTPConnection, body: bytes) -> float:
    start = time.perf_counter()
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
    connection.request("POST", "/v1/chat/completions", body, headers)
    if not (line := (response := connection.getresponse()).readline()).startswith(b"data:"):
        raise RuntimeError(line)
    seconds = time.perf_counter() - start
    response.read()
    return seconds


def cpu_seconds(process: int) -> float:
    """Linux has a clock for each process, whose id `clock_getcpuclockid` computes so."""
    return time.clock_gettime(~process << 3 | 2)


@contextmanager
def served(file: Path, tenant: str, upstream: int) -> Iterator[tuple[int, int]]:
    """The port and the process's id."""
    line = ["serve", "--store", file, "--tenant", tenant, "--api-key", KEY, "--port", "0"]
    command = [sys.executable, "-m", "fastweights", *line, "--base-url", f"http://127.0.0.1:{upstream}/v1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=users_environment()) as server:
        try:
            yield int(re.search(r" at http://127\.0\.0\.1:(\d+)", server.stdout.readline())[1]), server.pid
        finally:
            server.kill()


@contextmanager
def long_chat(bench: Bench, tenant: str, turns: int):
    with ExitStack() as stack:
        upstream = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Instant))
        Thread(target=upstream.serve_forever).start()
        stack.callback(upstream.shutdown)
        file, memory = stack.enter_context(copied(bench, tenant)), stack.enter_context(opened(bench, tenant))
        port, process = stack.enter_context(served(file, TENANTS[tenant][1], upstream.server_port))
        questions, answers = passages(bench, 10, 10, "calls"), passages(bench, 40, 80, "answers")
        earlier = islice(passages(bench, 10, 10, "earlier"), turns - 1)
        chat = [said for pair in zip(earlier, answers, strict=False) for said in pair]

        def added() -> Timing:
            times = []
            with (
                closing(HTTPConnection("127.0.0.1", port)) as through,
                closing(HTTPConnection("127.0.0.1", upstream.server_port)) as direct,
            ):
                for question in islice(questions, REQUESTS):
                    said = enumerate([*chat, question])
                    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in said]
                    body = json.dumps({"messages": messages, "stream": True}).encode()
                    start = bench.cpu_time and cpu_seconds(process)
                    seconds = first_token(through, body) - first_token(direct, body)
                    times.append(cpu_seconds(process) - start if bench.cpu_time else seconds)
                    chat[:] = [*chat, question, next(answers)][2:]
            return Timing(median(times))

        recall = partial(memory.recall, strengthen=False)
        yield Rivals(added, calls(bench, recall, passages(bench, 10, 10, "calls"), number=REQUESTS))


def cases(bench: Bench) -> Iterator[Case]:
    for tenant, turns in (("small", 1), ("small", 2), ("small", bench.size(200)), ("large", bench.size(200))):
        text = f"turn {turns}, {size(bench, tenant):,} items"
        prepare = partial(long_chat, bench, tenant, turns)
        yield Case("serve, added to the first token", text, "one recall", prepare, repeats=3)
