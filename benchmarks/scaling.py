"""How time and memory grow with length.

python benchmarks/scaling.py
"""

import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import torch

import fastweights as fw

DIM, PIECE = 256, 4096


def median_seconds(jobs: list[Callable[[], object]], repeats: int) -> list[float]:
    """The jobs take turns, so that a busy moment slows them alike. The first round warms up."""
    rounds = []
    for _ in range(repeats + 1):
        rounds.append([])
        for job in jobs:
            start = time.perf_counter()
            job()
            rounds[-1].append(time.perf_counter() - start)
    return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]


def training_time() -> None:
    layer, lengths = fw.NeuralMemory(DIM), (4096, 40_960)

    def step(x: torch.Tensor) -> None:
        layer(x)[0].square().mean().backward()

    short, long = median_seconds([partial(step, torch.randn(1, length, DIM)) for length in lengths], 5)
    print(f"Layer, forward and backward, {lengths}: {short:.2f} s and {long:.2f} s, {long / short:.1f}×")


@torch.no_grad()
def peak_megabytes_reading(length: int) -> float:
    layer, state = fw.NeuralMemory(DIM), None
    for _ in range(length // PIECE):
        _, state = layer(torch.randn(1, PIECE, DIM), state)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def reading_memory() -> None:
    for length in (16_384, 131_072, 1_048_576):
        # A process's peak never falls, so each length gets a new process.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            peak = pool.submit(peak_megabytes_reading, length).result()
        print(f"Layer, reading {length:,} tokens in calls of {PIECE:,}: peak {peak:.0f} MB resident")


@torch.no_grad()
def decoding_time() -> None:
    for variant in ("mac", "mag", "mal", "lmm"):
        model, jobs = fw.TitansForCausalLM(fw.models.preset("tiny", variant=variant)), []
        for length in (1_000, 100_000):
            cache = None
            for piece in torch.randint(256, (1, length)).split(PIECE, 1):
                cache = model(piece, cache=cache).cache
            jobs.append(partial(model, torch.zeros(1, 1, dtype=torch.long), cache=cache))
        early, late = (1000 * seconds for seconds in median_seconds(jobs, 200))
        print(f"Tiny {variant}, decoding token 1,000 and token 100,000: {early:.2f} ms and {late:.2f} ms")


if __name__ == "__main__":
    torch.manual_seed(0)
    reading_memory()  # first, as a child's peak starts from its parent's
    training_time()
    decoding_time()
