"""`fastweights compare`. `Settings` declares its options."""

import sys

from fastweights.cli.options import Out, Recipe, with_options
from fastweights.lab.compare.settings import Settings, prepare_workers


@with_options()
def compare(out: Out, settings: Settings, recipe: Recipe = None) -> None:
    """Train models of equal size on the same tasks, over learning rates and seeds, and tabulate them."""
    if settings.jobs > 1:
        prepare_workers()
    from fastweights.lab.compare import run

    try:
        run.compare(settings, out)
    except KeyboardInterrupt:
        print("Stopped. The finished trials are kept, and the same command goes on.", file=sys.stderr)
        raise
