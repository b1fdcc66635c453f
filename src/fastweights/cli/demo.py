"""`fastweights demo`: its options. `fastweights.lab.demo` does the work."""

from pathlib import Path
from typing import Annotated

from typer import Option

from fastweights.cli.options import Out, with_options
from fastweights.lab.training.settings import Compute


@with_options(but=("backend", "trackers", "accept_edits"))
def demo(
    compute: Compute,
    out: Out = Path("runs/demo"),
    steps: Annotated[int, Option(min=1, help="Training steps for each model.")] = 1000,
    max_length: Annotated[int, Option(min=128, help="The longest text to test, in bytes.")] = 65_536,
    samples: Annotated[int, Option(min=1, help="Tests at each length, in each fifth of the text.")] = 20,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Seeds the weights and the samples.")] = 0,
) -> None:
    """Train a tiny Titans and a control to recall a hidden key, then test far past the training length."""
    from fastweights.lab.demo import run_demo

    run_demo(out, steps, max_length, samples, seed, compute)
