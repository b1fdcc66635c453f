"""`fastweights bench`. `fastweights.lab.timing` has its options, and does the work."""

from pathlib import Path
from typing import Annotated

from typer import Context, Exit, Option

from fastweights.cli.options import Out, with_options
from fastweights.common.errors import InputError
from fastweights.lab.timing.settings import BenchSettings


@with_options()
def bench(
    context: Context,
    settings: BenchSettings,
    out: Out = Path("runs/bench"),
    check: Annotated[
        bool, Option("--check", help="Instead, check that the GPU kernels are right and faster on this GPU.")
    ] = False,
) -> None:
    """Measure tokens a second and peak memory against length, beside attention and any installed peers."""
    if not check:
        from fastweights.lab.timing.run import run_bench

        return run_bench(out, settings)
    sources = {each.opts[0]: context.get_parameter_source(str(each.name)) for each in context.command.params}
    typed = {flag for flag, source in sources.items() if source and source.name != "DEFAULT"}
    if unused := ", ".join(sorted(typed - {"--check", "--width", "--heads", "--dtype", "--device"})):
        raise InputError(f"--check does not use {unused}; give only --width, --heads, --dtype and --device")
    from fastweights.lab.timing.check import run_check

    raise Exit(0 if run_check(settings) else 1)
