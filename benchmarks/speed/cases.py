"""What a row of the benchmark is, and what the rows share: sizes, text, a clock and fresh processes."""

import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics
from types import ModuleType
from typing import NamedTuple

from experiments import TRAINING_BOOKS, copy_books

from fastweights.common.files import replacing

CHECKPOINTS = Path(__file__).parents[2] / "checkpoints"


class Timing(NamedTuple):
    """What a job returns if it measures itself, as for one token of many, or a percentile of many calls."""

    seconds: float
    peak_bytes: int | None = None


Job = Callable[[], object]


class Rivals(NamedTuple):
    """Two jobs that take turns. `note` turns our seconds into a remark, such as tokens a second."""

    ours: Job
    theirs: Job
    note: Callable[[float], str] | None = None


@dataclass(frozen=True)
class Case:
    """One row. `prepare` is not timed, and is called only if the row runs. It may be a context manager."""

    name: str
    input: str
    rival: str
    prepare: Callable[[], Rivals | AbstractContextManager[Rivals]]
    target: float | None = None  # for our time over the rival's
    repeats: int = 5
    warm_up: bool = True
    threads: int | None = None  # torch's; its default if None
    count_tensors: bool = False  # whether to run each job once more, for the peak bytes of its tensors


class Missing(Exception):
    """A row cannot run here. The message says how to get what it needs."""


class Compiled(Exception):
    """A process has compiled kernels, which it does only once. So it is timed again."""


def peer(module: str, requirement: str) -> ModuleType:
    if find_spec(module) is None:
        raise Missing(f"pip install {requirement}")
    return import_module(module)


# A process's peak memory starts from its parent's, so a small process stands in between.
_LAUNCHER = """
import os, subprocess, sys, time
start = time.perf_counter()
process = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(process.pid, 0)
print([time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss])
sys.exit(status != 0)
"""


def users_environment() -> dict[str, str]:
    """For a process that chooses its kernels, and keeps its bytecode, as a user's would."""
    unset = "FASTWEIGHTS_CPU_KERNELS", "PYTHONDONTWRITEBYTECODE"
    return {name: value for name, value in os.environ.items() if name not in unset}


@dataclass(frozen=True)
class Bench:
    """One run of the benchmark. Inputs that are slow to make may be kept in `out`."""

    data: Path | None
    out: Path
    seed: int = 0
    cpu_time: bool = False

    def size(self, usual: int, multiple: int = 1) -> int:
        """`usual` at seed 0. At any other, a `multiple` that is from 0.7 to 1.4 times as large."""
        factor = 2 ** random.Random(f"{self.seed} {usual}").uniform(-0.5, 0.5)
        return multiple * max(1, round(usual * factor / multiple)) if self.seed else usual

    def clock(self) -> float:
        return time.process_time() if self.cpu_time else time.perf_counter()

    @cached_property
    def text(self) -> str:
        """Four books, or else half a megabyte of Python's help."""
        if self.data is None:
            return "\n".join(topics.values())
        books = copy_books(self.data, self.out / "books")
        return "\n".join(books[name].read_text("utf-8") for name in TRAINING_BOOKS)

    def file(self, characters: int) -> Path:
        """A file of so much `text`, which repeats if it must."""
        if not (file := self.out / f"{'books' if self.data else 'help'}-{characters}.txt").exists():
            with replacing(file) as draft, draft.open("w", encoding="utf-8") as output:
                output.writelines(self.text[:left] for left in range(characters, 0, -len(self.text)))
        return file

    def python(self, *arguments: object, **variables: str) -> Timing:
        """Runs a fresh Python to its end. The peak is its resident memory."""
        command = [sys.executable, "-S", "-c", _LAUNCHER, sys.executable, *map(str, arguments)]
        done = subprocess.run(command, env=users_environment() | variables, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError("".join(done.stderr.strip().splitlines()[-1:]) or "the process was killed")
        if "compiling CPU kernels" in done.stderr and "NUMBA_CACHE_DIR" not in variables:
            raise Compiled
        wall, cpu, peak = json.loads(done.stdout)
        return Timing(cpu if self.cpu_time else wall, peak * (1 if sys.platform == "darwin" else 1024))

    def command(self, *arguments: object) -> Timing:
        return self.python("-m", "fastweights", *arguments)
