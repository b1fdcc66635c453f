"""`fastweights bench --check`: are the Triton kernels right on this GPU, and are they faster?

`backend="auto"` runs this check silently before it first uses the kernels, and caches the verdict (see
`ops.triton.trust`). This command runs it again, replaces the cached verdict, and prints all of its figures.
"""

import math
from collections.abc import Iterator

import torch

from fastweights.common.errors import InputError
from fastweights.common.terminal import progress_bars, table_lines
from fastweights.lab.timing.layers import EXPANSION, on_this_machine
from fastweights.lab.timing.settings import BenchSettings
from fastweights.ops.triton.fit import arrows, build_misfit, device_misfit, interpreting, size_misfit
from fastweights.ops.triton.trust import SETTING_VARIABLE, Finding, find_verdict, setting
from fastweights.ops.triton.verdict import RIVALS, TOLERANCE


def run_check(settings: BenchSettings) -> bool:
    """Checks memories of depth 1 and 2, and reports on each. Returns whether the kernels are right."""
    head_size, dtype = settings.width // settings.heads, on_this_machine(settings).dtype
    chosen, device = setting(), _device(settings.device)
    if interpreting() and dtype == "bfloat16":
        raise InputError("Triton's interpreter rounds bfloat16 worse than a GPU does; use --dtype float32")
    depths = [(head_size, head_size), (head_size, EXPANSION * head_size, head_size)]
    reasons = [size_misfit(sizes) or build_misfit(device, sizes, getattr(torch, dtype)) for sizes in depths]
    if all(reasons):
        raise InputError(f"the triton backend {reasons[0]}; change --width, --heads or --dtype")
    right = True
    for sizes, reason in zip(depths, reasons, strict=True):
        if reason:
            print(f"Not checked: the triton backend {reason}\n")
            continue
        with progress_bars(transient=True) as bars:
            bars.add_task(f"Compiling and checking {arrows(sizes)}", total=None)
            finding = find_verdict(device, sizes, dtype, again=True)
        print(*_report(finding), "", sep="\n", flush=True)
        right &= finding.verdict.right
    if chosen != "check":
        print(f'{SETTING_VARIABLE} is {chosen}, so "auto" does not look at these verdicts.')
    return right


def _device(name: str) -> torch.device:
    """Where to check. `name` is `--device`; if it names a GPU, that is the current one by now."""
    if name != "auto" and (name == "cpu") != interpreting():
        raise InputError(
            f"the check cannot run on {name}, as it takes the CPU with TRITON_INTERPRET=1 and a GPU without; "
            "leave out --device"
        )
    if not torch.cuda.is_available() and not interpreting():
        raise InputError(
            f'torch {torch.__version__} sees no GPU, so "auto" never takes the Triton kernels here; '
            "set TRITON_INTERPRET=1 to try the check in Triton's interpreter"
        )
    device = torch.device("cpu") if interpreting() else torch.device("cuda", torch.cuda.current_device())
    if reason := device_misfit(device):
        raise InputError(f'the triton backend {reason}; "auto" never takes it here')
    return device


def _report(finding: Finding) -> Iterator[str]:
    verdict, setup = finding.verdict, finding.verdict.setup
    yield str(setup)
    yield (
        f"Architecture {setup.architecture}, torch {setup.torch}, triton {setup.triton}, "
        f"source {setup.source[:12]}"
    )
    if verdict.errors:
        yield "Batch {}, {:,} tokens, heads {}".format(*verdict.shape)
        yield f"\nRelative error against chunked in float64; the limit is {TOLERANCE[setup.dtype]:g}"
        names = dict.fromkeys(name for errors in verdict.errors.values() for name in errors)
        rows = [[name, *(_error(errors.get(name)) for errors in verdict.errors.values())] for name in names]
        yield from table_lines([["", *verdict.errors], *rows])
    if verdict.seconds:
        rows = [
            [use, f"{ours * 1e3:,.3f}", f"{theirs * 1e3:,.3f} ({RIVALS[use]})", f"{theirs / ours:.3g}×"]
            for use, (ours, theirs) in verdict.seconds.items()
        ]
        yield ""
        yield from table_lines([["Milliseconds", "triton", "PyTorch", "speed"], *rows])
    yield f"\nVerdict: {verdict}"
    not_kept = "another try may go better" if verdict.temporary else finding.not_kept
    yield f"Not kept: {not_kept}" if not_kept else f"Kept in {setup.file}"


def _error(error: float | None) -> str:
    return "" if error is None else f"{error:.1e}" if math.isfinite(error) else "WRONG"
