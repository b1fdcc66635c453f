"""Tests the kernels on a GPU, then times them beside other libraries and against the hardware's limits.

pip install pytest pytest-xdist hypothesis fla-core titans-pytorch==0.5.5
python benchmarks/gpu.py
python benchmarks/gpu.py --small    # tries this script on the CPU; its figures mean nothing

A case that fails is reported, and the rest go on. The exit status is 1 if the tests or a case of ours failed.
"""

import argparse
import inspect
import math
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

import fastweights as fw
from fastweights.common.devices import Step
from fastweights.common.terminal import table_lines
from fastweights.lab.timing.layers import (
    CHUNK_SIZE,
    DEPTH_2,
    EXPANSION,
    FLA,
    TITANS,
    absent_peers,
    causal_attention,
    gated_delta_rule,
    layer_step,
    with_backward,
)
from fastweights.lab.timing.measure import Measurement, measure
from fastweights.lab.timing.run import describe_device, versions
from fastweights.lab.timing.settings import BenchSettings
from fastweights.ops.triton import check


class Sizes(NamedTuple):
    width: int
    heads: int
    shapes: list[tuple[int, int]]  # batch and length: many rows, then one long row
    preset: str
    model_shape: tuple[int, int]
    matrix: int  # the side of the matrix product that measures the GPU's peak rate
    repeats: int


FULL = Sizes(1024, 16, [(8, 4096), (1, 32_768)], "340m", (4, 4096), 8192, 30)
SMALL = Sizes(64, 2, [(2, 64), (1, 128)], "tiny", (1, 64), 128, 1)


class Case(NamedTuple):
    name: str
    build: Callable[[], Step]
    repeats: int


class Row(NamedTuple):
    ours: Case
    beside: Case
    limit: float | None = None  # the target: the most that our figure may be, as a multiple of theirs
    field: str = "seconds"


def draw_call(depth: int, length: int, setup: BenchSettings) -> check.Arguments:
    size, dtype = setup.width // setup.heads, getattr(torch, setup.dtype)
    sizes = (size, size) if depth == 1 else (size, EXPANSION * size, size)
    shape = setup.batch_size, setup.heads, CHUNK_SIZE
    return check.draw_call(sizes, dtype, length, "random", *shape, setup.device)


def scan_step(depth: int, length: int, setup: BenchSettings) -> Step:
    return check.scan_step(draw_call(depth, length, setup), setup.backend, backward=not setup.forward_only)


def peer_step(peer: Callable[..., torch.Tensor], length: int, setup: BenchSettings) -> Step:
    """`peer` takes some of a scan's arguments, under their names."""
    call = draw_call(1, length, setup)
    inputs = [call[name].requires_grad_() for name in inspect.signature(peer).parameters]
    return with_backward(partial(peer, *inputs), inputs, torch.randn_like(call["v"]))


def training_step(variant: str, sizes: Sizes, setup: BenchSettings) -> Step:
    with torch.device(setup.device):
        model = fw.TitansForCausalLM(fw.models.preset(sizes.preset, variant=variant))
        ids = torch.randint(model.config.vocab_size, sizes.model_shape)
    for module in model.modules():
        if isinstance(module, fw.NeuralMemory):
            module.backend = setup.backend
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step() -> None:
        with torch.autocast(setup.device, torch.bfloat16, enabled=setup.dtype == "bfloat16"):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def product_step(side: int, device: str) -> Step:
    return partial(torch.matmul, *torch.randn(2, side, side, dtype=torch.bfloat16, device=device))


def copy_step(size: int, device: str) -> Step:
    return partial(torch.Tensor.copy_, *torch.randn(2, size // 4, device=device))


def scan_counts(depth: int, length: int, setup: BenchSettings) -> tuple[int, int]:
    """The operations and the fewest bytes of a scan, forward and backward."""
    c, d = CHUNK_SIZE, setup.width // setup.heads
    h, memories = EXPANSION * d, setup.batch_size * setup.heads
    multiply_adds = 8 * c * d**2 + 5 * c**2 * d if depth == 1 else 15 * c * d * h + c**2 * (3 * h + 3 * d)
    # Each has a gradient: q, k, v, y and three float32 gates; the first weights, and the last W and S.
    token_bytes = 4 * d * getattr(torch, setup.dtype).itemsize + 3 * 4
    state_bytes = 3 * 4 * (d * d if depth == 1 else 2 * d * h)
    operations = 2 * 3 * multiply_adds * math.ceil(length / c)  # The backward pass is twice the forward.
    return memories * operations, memories * 2 * (length * token_bytes + state_bytes)


def plan(sizes: Sizes, setup: BenchSettings) -> tuple[list[Row], dict[Case, tuple[int, int]]]:
    """The table's rows, and the counts for each of our scans."""
    repeats, few = sizes.repeats, min(sizes.repeats, 3)
    rows, layer_rows, counts = [], [], {}
    for index, (batch, length) in enumerate(sizes.shapes):
        at, shape, long = replace(setup, batch_size=batch), f"{batch}×{length}", index == 1
        one, two = (Case(f"depth {n}, {shape}", partial(scan_step, n, length, at), repeats) for n in (1, 2))
        counts |= {one: scan_counts(1, length, at), two: scan_counts(2, length, at)}
        fla = Case(f"{FLA}, {shape}", partial(peer_step, gated_delta_rule, length, at), repeats)
        attention = Case(f"attention, {shape}", partial(peer_step, causal_attention, length, at), repeats)
        rows += [
            Row(one, fla, 1.3),
            Row(two, fla, None if long else 3),
            Row(two, attention, 1 if long else None),
        ]
        layer = Case(f"depth 2 layer, {shape}", partial(layer_step, DEPTH_2, length, at), repeats)
        titans = Case(f"{TITANS}, {shape}", partial(layer_step, TITANS, length, at), few)
        layer_rows += [Row(layer, titans, 1 / 20), Row(layer, titans, 1 / 3, "peak_bytes")]

    shape = "{}×{}".format(*sizes.model_shape)
    mag, full = (
        Case(f"{sizes.preset} {variant}, {shape}", partial(training_step, variant, sizes, setup), few)
        for variant in ("mag", "full")
    )
    decoding = (
        Case(f"decode, {at.backend}", partial(scan_step, 2, 1, replace(at, forward_only=True)), 10 * repeats)
        for at in (setup, replace(setup, backend="reference"))
    )
    # titans-pytorch is the slowest, so it goes last, where running out of time loses the least.
    return [*rows, Row(mag, full, 1 / 0.7), Row(*decoding), *layer_rows], counts


def check_kernels(small: bool, timeout: float) -> str:
    # Triton's interpreter is too slow for a trial. On a GPU, one process would spend minutes compiling.
    options = ["--collect-only", "-q"] if small else ["--numprocesses=auto", "--maxprocesses=16"]
    command = [sys.executable, "-m", "pytest", "tests/ops/test_kernels.py", *options]
    try:
        status = subprocess.run(command, cwd=Path(__file__).parents[1], timeout=timeout).returncode
    except subprocess.TimeoutExpired:
        return "FAILED (out of time)"
    return f"FAILED (pytest's status is {status})" if status else "not run" if small else "passed"


def figure(result: Measurement, field: str = "seconds") -> str:
    if result.failure:
        return "none"
    return f"{result.seconds * 1e3:,.3f} ms" if field == "seconds" else f"{result.peak_bytes / 1e6:,.1f} MB"


def print_rows(rows: list[Row], results: dict[Case, Measurement]) -> None:
    table = [["ours", "", "beside", "", "ratio", "target"]]
    for row in rows:
        pair = row.ours, row.beside
        ours, theirs = (getattr(results[case], row.field) for case in pair)
        ratio, target = "", f"≤ {row.limit:.3g}" if row.limit else ""
        if ours and theirs:
            ratio = f"{ours / theirs:.3f}"
            target += target and (" met" if ours / theirs <= row.limit else " MISSED")
        sides = [cell for case in pair for cell in (case.name, figure(results[case], row.field))]
        table.append([*sides, ratio, target])
    print("", *table_lines(table, right=[1, 3, 4]), sep="\n")


def print_floors(
    counts: dict[Case, tuple[int, int]], results: dict[Case, Measurement], flops: float, bandwidth: float
) -> None:
    """A scan's floor is the least time that it could take: max(operations / flops, bytes / bandwidth)."""
    print(f"\nCeilings: {flops / 1e12:,.4g} TFLOP/s (bf16 product), {bandwidth / 1e9:,.0f} GB/s (copy)")
    table = [["", "GFLOP", "MB", "floor, ms", "set by", "floor / time"]]
    for case, (operations, size) in counts.items():
        floor, bound = max((operations / flops, "operations"), (size / bandwidth, "bytes"))
        share = f"{floor / seconds:.1%}" if (seconds := results[case].seconds) else "none"
        table.append(
            [case.name, f"{operations / 1e9:.2f}", f"{size / 1e6:.1f}", f"{floor * 1e3:.3f}", bound, share]
        )
    print(*table_lines(table, right=[1, 2, 3, 5]), sep="\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--small", action="store_true", help="tiny sizes, on the CPU")
    parser.add_argument("--backend", help="ours; triton by default, or chunked with --small")
    parser.add_argument("--minutes", type=float, default=7.75, help="give up on what is left after this long")
    options = parser.parse_args()
    if not options.small and not torch.cuda.is_available():
        parser.error("there is no GPU; --small tries the script on the CPU")
    sizes, device, dtype, backend = (
        (SMALL, "cpu", "float32", "chunked") if options.small else (FULL, "cuda", "bfloat16", "triton")
    )
    backend = options.backend or backend
    setup = BenchSettings(width=sizes.width, heads=sizes.heads, dtype=dtype, backend=backend, device=device)
    budget, start = 60 * options.minutes, time.monotonic()
    tests = check_kernels(options.small, budget / 2)

    rows, counts = plan(sizes, setup)
    copied = 32 * sizes.matrix**2  # far more than a cache holds
    product = Case("product", partial(product_step, sizes.matrix, device), sizes.repeats)
    copy = Case("copy", partial(copy_step, copied, device), sizes.repeats)
    absent, results = absent_peers(device), {}
    # Ours go first, so that a peer that tunes itself for minutes cannot use up their time.
    for case in dict.fromkeys([product, copy, *(row.ours for row in rows), *(row.beside for row in rows)]):
        left = start + budget - time.monotonic()
        reason = absent.get(case.name.partition(",")[0], "out of time" if left <= 0 else None)
        limit = min(left, budget / 3)
        result = Measurement(failure=reason) if reason else measure(case.build, case.repeats, limit)
        results[case], elapsed = result, time.monotonic() - start
        print(f"{elapsed:4.0f} s  {case.name}: {result.failure or figure(result)}", flush=True)

    print(f"\n{describe_device(device)}; " + ", ".join(map(" ".join, versions().items())))
    print(f"{dtype}, {sizes.heads} heads of {sizes.width // sizes.heads}, backend {setup.backend}")
    print(f"Kernel tests: {tests}")
    print_rows(rows, results)
    if results[product].seconds and results[copy].seconds:
        flops, bandwidth = 2 * sizes.matrix**3 / results[product].seconds, 2 * copied / results[copy].seconds
        print_floors(counts, results, flops, bandwidth)
    print()
    for case, result in results.items():
        if result.failure:
            print(f"No figure for {case.name}: {result.failure}")
    return int(tests.startswith("FAILED") or any(results[row.ours].failure for row in rows))


if __name__ == "__main__":
    sys.exit(main())
