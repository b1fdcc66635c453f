"""`fastweights bench`: its options. `fastweights.lab.timing` does the work."""

from pathlib import Path
from typing import Annotated

from typer import Context, Exit, Option

from fastweights.cli.options import Out
from fastweights.common.errors import InputError
from fastweights.common.options import TrainingDtypeName, parse_lengths

_USED_BY_CHECK = ("check", "width", "heads", "dtype", "device")


def bench(
    context: Context,
    out: Out = Path("runs/bench"),
    lengths: Annotated[str, Option(help="Tokens in a sample, with commas between.")] = "1024,4096,16384",
    batch_size: Annotated[int, Option(min=1, help="Samples in a batch.")] = 1,
    width: Annotated[int, Option(min=1, help="The size of a layer's input and output.")] = 256,
    heads: Annotated[int, Option(min=1, help="Heads in a layer.")] = 4,
    dtype: Annotated[
        TrainingDtypeName, Option(help="The activations' type. auto is bfloat16 on a GPU that has it.")
    ] = "auto",
    device: Annotated[
        str, Option(help="cpu, cuda or cuda:1 and so on. auto is cuda if it is there.", metavar="NAME")
    ] = "auto",
    backend: Annotated[str, Option(help="NeuralMemory's backend.")] = "auto",
    repeats: Annotated[int, Option(min=1, help="Timed steps in each case; the median counts.")] = 5,
    forward_only: Annotated[bool, Option("--forward-only", help="Time reading, without gradients.")] = False,
    check: Annotated[
        bool, Option("--check", help="Instead, check that the GPU kernels are right and faster on this GPU.")
    ] = False,
) -> None:
    """Measure tokens a second and peak memory against length, beside attention and any installed peers."""
    sizes = sorted(set(parse_lengths("--lengths", lengths)))
    if width % heads:
        raise InputError(f"--width {width} does not divide into {heads} heads; use a multiple of {heads}")
    if check:
        _refuse_unused(context)
    from fastweights.lab.timing.check import run_check
    from fastweights.lab.timing.layers import LayerSetup, bench_device, bench_dtype
    from fastweights.lab.timing.run import run_bench

    device_name = bench_device(device)
    dtype_name = bench_dtype(dtype, device_name)
    if check:
        raise Exit(0 if run_check(width // heads, dtype_name, device) else 1)
    setup = LayerSetup(
        batch_size=batch_size,
        width=width,
        heads=heads,
        dtype=dtype_name,
        backend=backend,
        forward_only=forward_only,
        device=device_name,
    )
    run_bench(out, sizes, setup, repeats)


def _refuse_unused(context: Context) -> None:
    """Raises if the user gave an option that `--check` would ignore."""
    unused = [
        "--" + name.replace("_", "-")
        for name in context.params
        if name not in _USED_BY_CHECK and getattr(context.get_parameter_source(name), "name", "") != "DEFAULT"
    ]
    if unused:
        raise InputError(
            f"--check does not use {', '.join(unused)}; give only --width, --heads, --dtype and --device"
        )
