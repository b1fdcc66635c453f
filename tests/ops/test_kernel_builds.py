"""The kernels compile for each GPU architecture, within its limits. No GPU is needed.

This process has Triton's interpreter, which compiles nothing, so each test starts another.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import LONG_TESTS, ROOT

from fastweights.ops.triton.fit import KERNEL_SIZES

pytest.importorskip("triton")

TESTS = Path(__file__).parent
BENCHMARKS = ROOT / "benchmarks"
ARCHITECTURES = ["sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


def run(*arguments):
    path = os.pathsep.join(filter(None, [str(BENCHMARKS), os.environ.get("PYTHONPATH")]))
    environment = os.environ | dict(TRITON_INTERPRET="0", PYTHONPATH=path)
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


def compiled_kernels(options):
    """The names of the kernels that were built. The script fails if one is beyond its GPU's limits."""
    done = run(BENCHMARKS / "kernel_resources.py", "--json", *options.split())
    assert done.returncode == 0, done.stderr
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert [row for row in rows if row["serialised"]] == []
    return {row["kernel"] for row in rows}


@pytest.mark.slow
def test_every_kernel_of_the_default_memory_compiles_for_an_h100():
    kernels = compiled_kernels("--architecture sm_90 --sizes 64,128,64 --dtype bfloat16")
    assert {"write_deep", "read", "write_deep_backward", "read_backward", "decode"} <= kernels


@pytest.mark.parametrize(
    "options",
    [
        pytest.param("--architecture sm_86 --sizes 128,128 --dtype bfloat16", id="shared memory"),
        pytest.param("--architecture sm_100 --sizes 64,128,64 --dtype bfloat16", id="tensor memory"),
        pytest.param("--architecture sm_80 sm_100 sm_120 --sizes 32,32 --dtype bfloat16", id="the rest"),
    ],
)
@pytest.mark.slow
def test_the_kernel_that_is_hardest_to_fit_compiles(options):
    assert len(compiled_kernels(f"{options} --kernel write_linear write_deep")) == 1


@pytest.mark.skipif(not LONG_TESTS, reason="about a minute each; set FASTWEIGHTS_LONG_TESTS=1")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("sizes", [",".join(map(str, sizes)) for sizes in KERNEL_SIZES])
def test_every_kernel_compiles_for_every_architecture(architecture, sizes):
    assert len(compiled_kernels(f"--architecture {architecture} --sizes {sizes}")) >= 9


@pytest.mark.slow
def test_a_kernel_that_is_too_large_is_named():
    program = "import kernel_resources as k; k.SHARED_KB['sm_86'] = 1; exit(k.main())"
    options = "--architecture sm_86 --sizes 32,32 --dtype bfloat16 --kernel sum_outer_products"
    done = run("-c", program, *options.split())
    assert done.returncode == 1 and "Too large for the architecture: sum_outer_products (sm_86" in done.stderr


@pytest.mark.slow
def test_no_call_needs_a_build_that_the_check_has_not_run():
    done = run(TESTS / "kernel_builds.py")
    assert done.returncode == 0 and not done.stdout, done.stdout + done.stderr
