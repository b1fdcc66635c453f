"""Compiles every kernel for an H100, with no GPU, and prints what each needs.

python benchmarks/kernel_resources.py [--json] [--sizes 64,128,64] [--dtype bfloat16]

It runs the real host code on CPU tensors, with each launch turned into a compilation.
"""

import argparse
import re
import subprocess
import tempfile
from itertools import pairwise, product
from pathlib import Path
from unittest.mock import Mock, patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

from fastweights.ops import MemoryState, _backends, memory_scan


def compile_kernels(sizes: tuple[int, ...], dtype: torch.dtype) -> list:
    """The kernels of a forward pass, a backward pass and a decoding step."""
    kernels, launch = [], triton.JITFunction.run

    def compile_only(self: triton.JITFunction, *arguments: object, warmup: bool, **options: object) -> None:
        kernels.append(launch(self, *arguments, warmup=True, **options))

    def scan(time: int) -> torch.Tensor:
        x = torch.zeros(2, time, 2, sizes[0], dtype=dtype, requires_grad=True)
        state = MemoryState.initial([torch.zeros(2, 2, *shape) for shape in pairwise(sizes)])
        flags = torch.ones(2, time, dtype=torch.bool)
        lr = torch.zeros(2, time, 2)
        return memory_scan(x, x, x, state, lr=lr, rule="delta", mask=flags, reset=~flags, backend="triton")[0]

    with patch.object(triton.JITFunction, "run", compile_only), patch.object(_backends, "_runs_on"):
        scan(130).sum().backward()
        with torch.no_grad():
            scan(1)
    return list(dict.fromkeys(kernels))


def resources(kernel: triton.compiler.CompiledKernel) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(kernel.asm["ptx"])
        command = [get_ptxas(90).path, "-v", "--gpu-name=sm_90a", "kernel.ptx"]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return dict(
        kernel=kernel.name,
        warps=kernel.metadata.num_warps,
        shared=kernel.metadata.shared,
        registers=int(re.search(r"Used (\d+) registers", report)[1]),
        spilled=int(re.search(r"(\d+) bytes stack frame", report)[1]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sizes", nargs="+", type=lambda text: tuple(map(int, text.split(","))))
    parser.add_argument("--dtype", nargs="+", default=["bfloat16", "float32"])
    options = parser.parse_args()
    triton.runtime.driver.set_active(Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
    for sizes, dtype in product(options.sizes or _backends.KERNEL_SIZES, options.dtype):
        print(sizes, dtype)
        for kernel in compile_kernels(sizes, getattr(torch, dtype)):
            print(resources(kernel), flush=True)


if __name__ == "__main__":
    main()
