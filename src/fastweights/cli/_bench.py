"""`fastweights bench`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from fastweights._errors import InputError
from fastweights.cli._options import parse_lengths


def bench(
    out: Annotated[Path, Option(help="The folder for bench.png and bench.json.", metavar="DIR")] = Path(
        "runs/bench"
    ),
    lengths: Annotated[str, Option(help="Tokens in a sample, with commas between.")] = "1024,4096,16384",
    batch_size: Annotated[int, Option(min=1, help="Samples in a batch.")] = 1,
    width: Annotated[int, Option(min=1, help="The size of a layer's input and output.")] = 256,
    heads: Annotated[int, Option(min=1, help="Heads in a layer.")] = 4,
    dtype: Annotated[
        Literal["float32", "bfloat16"] | None,
        Option(help="The activations' type.", show_default="bfloat16 on a GPU"),
    ] = None,
    backend: Annotated[str, Option(help="NeuralMemory's backend.")] = "auto",
    repeats: Annotated[int, Option(min=1, help="Timed steps in each case; the median counts.")] = 5,
    forward_only: Annotated[bool, Option("--forward-only", help="Time reading, without gradients.")] = False,
) -> None:
    """Measure tokens a second and peak memory against length, beside attention and any installed peers."""
    sizes = sorted(set(parse_lengths("--lengths", lengths)))
    if width % heads:
        raise InputError(f"--width {width} does not divide into {heads} heads; use a multiple of {heads}")
    from fastweights.evals._bench import run_bench
    from fastweights.evals._bench_layers import Settings, default_dtype

    settings = Settings(batch_size, width, heads, dtype or default_dtype(), backend, forward_only)
    run_bench(out, sizes, settings, repeats)
