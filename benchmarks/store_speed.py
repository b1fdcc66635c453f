"""How long an `AgentMemory` takes to start, to write and to recall, with its default embedder.

    python benchmarks/store_speed.py DATA --out runs/store

The items are runs of 8 to 40 words from the books. The stores are kept, as they are slow to fill.
"""

import asyncio
import json
import os
import random
import resource
import shutil
import sys
import time
from pathlib import Path

import mcp
import numpy as np
import psutil
from experiments import TEST_BOOK, TRAINING_BOOKS, copy_books, parser, print_table

import fastweights as fw
from fastweights.store.embedding import DEFAULT_EMBEDDER, Embedder

SMALL = 1000


def passages(words: list[str], count: int, lengths: tuple[int, int], seed: int) -> list[str]:
    rng = random.Random(seed)
    starts = rng.sample(range(len(words) - lengths[1]), count)
    return [" ".join(words[start : start + rng.randint(*lengths)]) for start in starts]


def filled(file: Path, tenants: dict[str, list[str]]) -> Path:
    """A copy to work on."""
    if not file.exists():
        (draft := file.with_suffix(".draft")).unlink(missing_ok=True)
        with fw.AgentMemory(draft) as store:
            for name, texts in tenants.items():
                items = (dict(id=str(id), text=text, tier="episodic") for id, text in enumerate(texts))
                lines = (json.dumps(item) + "\n" for item in items)
                (source := file.with_suffix(".jsonl")).write_text("".join(lines))
                store.tenant(name).import_file(source)
        draft.replace(file)
    return Path(shutil.copy(file, file.with_suffix(".work")))


def milliseconds(call, arguments: list) -> list[float]:
    times = []
    for argument in arguments:
        start = time.perf_counter()
        call(argument)
        times.append(1000 * (time.perf_counter() - start))
    return times


def percentiles(call, arguments: list) -> str:
    return "{:.1f} / {:.1f}".format(*np.percentile(milliseconds(call, arguments), [50, 95]))


async def launch(file: Path) -> tuple[float, int]:
    """The seconds from starting the MCP server to its first answer, and its peak memory in MB (on Linux)."""
    command = ["-m", "fastweights", "memory", "serve", "--store", str(file), "--tenant", "small"]
    start = time.perf_counter()
    async with mcp.Client(
        mcp.StdioServerParameters(command=sys.executable, args=command, env=dict(os.environ))
    ) as client:
        assert not (await client.call_tool("recall", {"query": "Who saw the whale?"})).is_error
        seconds = time.perf_counter() - start
        status = Path(f"/proc/{psutil.Process().children()[0].pid}/status").read_text()
    return seconds, int(status.split("VmHWM:")[1].split()[0]) // 1024


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--items", type=int, default=100_000)
    options.add_argument("--calls", type=int, default=300)
    arguments = options.parse_args()
    books = copy_books(arguments.data, arguments.out / "books")
    words = [word for name in TRAINING_BOOKS for word in books[name].read_text("utf-8").split()]
    small, large = passages(words, SMALL, (8, 40), 0), passages(words, arguments.items, (8, 40), 1)
    queries = passages(words, arguments.calls, (10, 10), 2)
    new = passages(books[TEST_BOOK].read_text("utf-8").split(), arguments.calls, (8, 40), 3)
    alone = filled(arguments.out / "alone.db", {"small": small})
    shared = filled(arguments.out / f"shared-{arguments.items}.db", {"small": small, "large": large})

    rows = []
    for file, name in ((alone, "small"), (shared, "small"), (shared, "large")):
        with fw.AgentMemory(file) as store:
            store.tenant("warm-up").remember("Load the embedder.")
            memory = store.tenant(name)
            row = [name, " and ".join(sorted({*store.tenants()} - {"warm-up"}))]
            row.append(f"{milliseconds(memory.recall, ['first'])[0]:.0f}")
            row += [percentiles(memory.recall, queries), percentiles(memory.remember, new)]
            row.append(f"{milliseconds(memory.forget, ['0'])[0]:.0f}")
        rows.append(
            [*row, file.stat().st_size // 10**6, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024]
        )
    header = ["Tenant", "In the file", "First call, ms", "Recall, median / 95%", "Write, median / 95%"]
    print_table([*header, "Forget, ms", "File MB", "Peak MB"], rows)
    launches = [asyncio.run(launch(arguments.out / "alone.work")) for _ in range(7)]
    print("\nThe MCP server first answers after {:.2f} s, in {:.0f} MB.".format(*np.median(launches, 0)))
    embed = Embedder.of(DEFAULT_EMBEDDER)
    alone = [percentiles(embed, [[text] for text in texts]) for texts in (queries, new)]
    print("The embedder alone takes {} for a recall, and {} for a write.".format(*alone))


if __name__ == "__main__":
    main()
