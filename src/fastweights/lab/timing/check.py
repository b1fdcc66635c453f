"""`fastweights bench --check`: runs the check of the Triton kernels again, and prints all of its figures.

The verdict replaces the one that `backend="auto"` follows. See `ops.triton.trust`.
"""

import math
from collections.abc import Iterator

import torch

from fastweights.common.errors import InputError
from fastweights.common.terminal import progress_bars, table_lines
from fastweights.lab.timing.layers import EXPANSION, on_this_machine
from fastweights.lab.timing.settings import BenchSettings
from fastweights.ops.triton import fit, trust


def run_check(settings: BenchSettings) -> bool:
    """Checks memories of depth 1 and 2, and reports on each. Returns whether the kernels are right."""
    settings, chosen = on_this_machine(settings), trust.setting()
    if not (torch.cuda.is_available() or fit.interpreting()):
        raise InputError(
            f'torch {torch.__version__} sees no GPU, so "auto" never takes the Triton kernels here; '
            "set TRITON_INTERPRET=1 to try the check in Triton's interpreter"
        )
    if fit.interpreting() and settings.dtype == "bfloat16":
        raise InputError("Triton's interpreter rounds bfloat16 worse than a GPU does; use --dtype float32")
    device = torch.empty(0, device=settings.device).device  # with its number, for the child process
    if reason := fit.device_misfit(device):
        raise InputError(f'the triton backend {reason}; "auto" never takes it there')
    size, right = settings.width // settings.heads, True
    depths = [(size, size), (size, EXPANSION * size, size)]
    reasons = [fit.build_misfit(device, sizes, getattr(torch, settings.dtype)) for sizes in depths]
    if all(reasons):
        raise InputError(f"the triton backend {reasons[0]}; change --width, --heads or --dtype")
    for sizes, reason in zip(depths, reasons, strict=True):
        if reason:
            print(f"Not checked: the triton backend {reason}\n")
            continue
        setup = trust.setup_of(device, sizes, settings.dtype)
        with progress_bars(transient=True) as bars:
            bars.add_task(f"Compiling and checking {setup}", total=None)
            verdict, _, not_kept = trust.find_verdict(device, setup, again=True)
        not_kept = "another try may go better" if verdict.temporary else not_kept
        where = f"Not kept: {not_kept}" if not_kept else f"Kept in {setup.file}"
        print(*_figures(verdict), f"\nVerdict: {verdict}", where, "", sep="\n", flush=True)
        right &= verdict.right
    if chosen != "check":
        print(f'{trust.SETTING_VARIABLE} is {chosen}, so "auto" does not look at these verdicts.')
    return right


def _figures(verdict: trust.Verdict) -> Iterator[str]:
    setup = verdict.subject
    yield str(setup)
    yield f"{setup.architecture}, torch {setup.torch}, triton {setup.triton}, source {setup.source[:12]}"
    if verdict.errors:
        yield "Batch {}, {:,} tokens, heads {}".format(*verdict.shape)
        yield f"\nRelative error against chunked in float64; the limit is {trust.TOLERANCE[setup.dtype]:g}"
        names = dict.fromkeys(name for errors in verdict.errors.values() for name in errors)
        rows = [[name, *(_error(errors.get(name)) for errors in verdict.errors.values())] for name in names]
        yield from table_lines([["", *verdict.errors], *rows])
    if verdict.seconds:
        rows = [
            [use, f"{race.kernels * 1e3:,.3f}", f"{race.rival * 1e3:,.3f} ({trust.RIVALS[use]})"]
            for use, race in verdict.seconds.items()
        ]
        yield from ("", *table_lines([["Milliseconds", "triton", "PyTorch"], *rows]))


def _error(error: float | None) -> str:
    return "" if error is None else f"{error:.1e}" if math.isfinite(error) else "WRONG"
