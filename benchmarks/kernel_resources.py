"""Compiles every kernel for each GPU architecture, with no GPU, and prints what each needs.

python benchmarks/kernel_resources.py
python benchmarks/kernel_resources.py --architecture sm_90 --sizes 64,128,64 --kernel write_deep

It runs the real host code on CPU tensors, with each launch turned into a compilation. The exit status is 1
if a kernel needs more shared memory or tensor memory than its architecture has.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import pairwise, product
from pathlib import Path
from typing import NamedTuple
from unittest.mock import Mock, patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastweights.ops import MemoryState, memory_scan
from fastweights.ops.triton import fit

# The most shared memory that a program can have. sm_89 has as much as sm_86.
SHARED_KB = {"sm_80": 163, "sm_86": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99}
TENSOR_COLUMNS = 512  # on an architecture that has tensor memory
ROW = "{:34}{:>6}{:>9}{:>16}{:>11}{:>9}{:>12}"


class Resources(NamedTuple):
    kernel: str
    warps: int
    shared: int  # bytes in a program
    tensor_columns: int  # of tensor memory, in a program
    registers: int  # in a thread
    spilled: int  # bytes in a thread
    serialised: bool  # for want of registers, each matrix instruction waits for the one before


@contextmanager
def compiling_for(architecture: str, only: Collection[str] | None = None) -> Iterator[list]:
    """Turns each launch into a compilation, and collects the kernels. `only` names those to compile."""
    chip = fit.Chip(architecture, architecture, 1)
    kernels, launch = [], triton.JITFunction.run

    def compile_only(self: triton.JITFunction, *arguments: object, warmup: bool, **options: object) -> None:
        if only is None or self.__name__ in only:
            kernels.append(launch(self, *arguments, warmup=True, **options))

    # Triton keeps the builds of each device apart, so each architecture gets a device of its own.
    target = GPUTarget("cuda", chip.capability, 32)
    driver = Mock(get_current_target=lambda: target, get_current_device=lambda: chip.capability)
    triton.runtime.driver.set_active(driver)
    with (
        patch.object(triton.JITFunction, "run", compile_only),
        patch.object(fit, "INTERPRETER", chip),
        patch.object(fit, "device_misfit", lambda _: None),
    ):
        yield kernels


def launch_all(sizes: tuple[int, ...], dtype: torch.dtype, time: int = 130, heads: int = 16) -> None:
    """A forward pass, a backward pass and a decoding step."""

    def scan(time: int) -> torch.Tensor:
        x = torch.zeros(2, time, heads, sizes[0], dtype=dtype, requires_grad=True)
        state = MemoryState.initial([torch.zeros(2, heads, *shape) for shape in pairwise(sizes)])
        flags = torch.ones(2, time, dtype=torch.bool)
        lr = torch.zeros(2, time, heads)
        return memory_scan(x, x, x, state, lr=lr, rule="delta", mask=flags, reset=~flags, backend="triton")[0]

    scan(time).sum().backward()
    with torch.no_grad():
        scan(1)


def resources(kernel: triton.compiler.CompiledKernel) -> Resources:
    about, tools = kernel.metadata, triton.knobs.nvidia
    with tempfile.TemporaryDirectory() as folder:

        def run(*command: str) -> str:
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
            return done.stdout + done.stderr

        Path(folder, "kernel.cubin").write_bytes(kernel.asm["cubin"])
        usage = run(tools.cuobjdump.path, "--dump-resource-usage", "kernel.cubin")
        serialised = False
        if "wgmma" in kernel.asm["ptx"]:  # Only sm_90's products can be, and only the assembler tells.
            Path(folder, "kernel.ptx").write_text(kernel.asm["ptx"])
            serialised = "are serialized" in run(tools.ptxas.path, "-v", "--gpu-name=sm_90a", "kernel.ptx")
    registers, spilled = (int(re.search(rf"{field}:(\d+)", usage)[1]) for field in ("REG", "STACK"))
    columns = about.tmem_size or 0
    return Resources(kernel.name, about.num_warps, about.shared, columns, registers, spilled, serialised)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--architecture", nargs="+", choices=SHARED_KB, default=[*SHARED_KB])
    parser.add_argument("--sizes", nargs="+", type=lambda text: tuple(map(int, text.split(","))))
    parser.add_argument("--dtype", nargs="+", choices=(dtypes := ["bfloat16", "float32"]), default=dtypes)
    parser.add_argument("--kernel", nargs="+", help="only the kernels of these names")
    parser.add_argument("--json", action="store_true", help="a line for each kernel")
    options = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("the interpreter compiles nothing; unset TRITON_INTERPRET")
    too_large = []
    for architecture, sizes, dtype in product(
        options.architecture, options.sizes or fit.KERNEL_SIZES, options.dtype
    ):
        title = f"{architecture}, {fit.arrows(sizes)}, {dtype}"
        if not options.json:
            print("\n" + ROW.format(title, *Resources._fields[1:]))
        with compiling_for(architecture, options.kernel) as kernels:
            if reason := fit.build_misfit(torch.device("cpu"), sizes, getattr(torch, dtype)):
                print(f"Declined: the triton backend {reason}", file=sys.stderr)
                continue
            launch_all(sizes, getattr(torch, dtype))
        if not kernels:
            parser.error(f"{title} has no such kernel; leave out --kernel to list them")
        for row in map(resources, dict.fromkeys(kernels)):
            line = dict(architecture=architecture, sizes=sizes, dtype=dtype) | row._asdict()
            print(json.dumps(line) if options.json else ROW.format(*map(str, row)), flush=True)
            if row.shared > 1024 * SHARED_KB[architecture] or row.tensor_columns > TENSOR_COLUMNS:
                too_large.append(f"{row.kernel} ({title})")
    if too_large:
        print("Too large for the architecture:", "; ".join(too_large), file=sys.stderr)
    return int(bool(too_large))


if __name__ == "__main__":
    sys.exit(main())
