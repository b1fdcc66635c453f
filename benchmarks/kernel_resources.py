"""Compiles every kernel for an H100, with no GPU, and prints what each needs.

python benchmarks/kernel_resources.py [--json] [--sizes 64,128,64] [--dtype bfloat16]

It runs the real host code on CPU tensors, with each launch turned into a compilation.
"""

import argparse
import json
import re
import subprocess
import tempfile
from itertools import pairwise, product
from pathlib import Path
from typing import NamedTuple
from unittest.mock import Mock, patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastweights.ops import MemoryState, memory_scan
from fastweights.ops._gpu import _fit

HEADS = 16  # as in gpu.py; Triton makes a separate build for multiples of 16
ROW = "{:22}{:>6}{:>9}{:>11}{:>9}{:>12}"


class Resources(NamedTuple):
    kernel: str
    warps: int
    shared: int  # bytes in a program
    registers: int  # in a thread
    spilled: int  # bytes in a thread
    serialised: bool  # for want of registers, each matrix instruction waits for the one before


def compile_kernels(sizes: tuple[int, ...], dtype: torch.dtype) -> list:
    """The kernels of a forward pass, a backward pass and a decoding step."""
    kernels, launch = [], triton.JITFunction.run

    def compile_only(self: triton.JITFunction, *arguments: object, warmup: bool, **options: object) -> None:
        kernels.append(launch(self, *arguments, warmup=True, **options))

    def scan(time: int) -> torch.Tensor:
        x = torch.zeros(2, time, HEADS, sizes[0], dtype=dtype, requires_grad=True)
        state = MemoryState.initial([torch.zeros(2, HEADS, *shape) for shape in pairwise(sizes)])
        flags = torch.ones(2, time, dtype=torch.bool)
        lr = torch.zeros(2, time, HEADS)
        return memory_scan(x, x, x, state, lr=lr, rule="delta", mask=flags, reset=~flags, backend="triton")[0]

    with patch.object(triton.JITFunction, "run", compile_only), patch.object(_fit, "_runs_on"):
        scan(130).sum().backward()
        with torch.no_grad():
            scan(1)
    return list(dict.fromkeys(kernels))


def resources(kernel: triton.compiler.CompiledKernel) -> Resources:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(kernel.asm["ptx"])
        command = [triton.knobs.nvidia.ptxas.path, "-v", "--gpu-name=sm_90a", "kernel.ptx"]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    registers, spilled = (
        int(re.search(rf"(\d+) {unit}", report)[1]) for unit in ("registers", "bytes stack")
    )
    warps, shared = kernel.metadata.num_warps, kernel.metadata.shared
    return Resources(kernel.name, warps, shared, registers, spilled, "are serialized" in report)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sizes", nargs="+", type=lambda text: tuple(map(int, text.split(","))))
    parser.add_argument("--dtype", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--json", action="store_true", help="a line for each kernel")
    options = parser.parse_args()
    triton.runtime.driver.set_active(Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
    for sizes, dtype in product(options.sizes or _fit.KERNEL_SIZES, options.dtype):
        if not options.json:
            print("\n" + ROW.format(f"{'→'.join(map(str, sizes))} {dtype}", *Resources._fields[1:]))
        for row in map(resources, compile_kernels(sizes, getattr(torch, dtype))):
            print(json.dumps(row._asdict()) if options.json else ROW.format(*map(str, row)), flush=True)


if __name__ == "__main__":
    main()
