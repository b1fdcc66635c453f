"""Times the rows, keeps each result as it comes, and prints the table."""

import gc
import hashlib
import json
import pkgutil
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from importlib import import_module
from pathlib import Path
from statistics import median

import torch

import fastweights as fw
from fastweights.common.devices import failure_of
from fastweights.common.terminal import table_lines
from fastweights.lab.timing.measure import peak_bytes_of
from fastweights.lab.timing.run import describe_device, versions
from speed.cases import Bench, Case, Compiled, Job, Missing, Rivals, Timing

FOLDER = Path(__file__).parent
THREADS = torch.get_num_threads()


def all_cases(bench: Bench) -> Iterator[Case]:
    for module in pkgutil.iter_modules([str(FOLDER)]):
        if module.name != "__main__" and hasattr(rows := import_module(f"speed.{module.name}"), "cases"):
            yield from rows.cases(bench)


def measure(case: Case, bench: Bench, repeats: int | None = None) -> dict:
    """The jobs take turns, so that a busy moment slows them alike. The ratio is the median round's."""

    def timed(job: Job) -> Timing:
        start = bench.clock()
        try:
            result = job()
        except Compiled:
            start, result = bench.clock(), job()
        return result if isinstance(result, Timing) else Timing(bench.clock() - start)

    torch.manual_seed(bench.seed)
    torch.set_num_threads(case.threads or THREADS)
    prepared = case.prepare()
    with nullcontext(prepared) if isinstance(prepared, Rivals) else prepared as (*jobs, note):
        gc.collect()
        rounds = [[timed(job) for job in jobs] for _ in range(case.warm_up + (repeats or case.repeats))]
        rounds = rounds[case.warm_up :]
        seconds = [median(timing.seconds for timing in side) for side in zip(*rounds, strict=True)]
        peaks = map(peak_bytes_of, jobs) if case.count_tensors else (last.peak_bytes for last in rounds[-1])
        return {
            "ratio": median(ours.seconds / theirs.seconds for ours, theirs in rounds),
            "seconds": seconds,
            "peak_bytes": list(peaks),
            "note": note(seconds[0]) if note else "",
        }


def table(results: list[tuple[Case, dict]]) -> Iterator[str]:
    """Worst first: by the ratio over its target, or over 1 where there is none."""

    def duration(seconds: float) -> str:
        return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"

    rows = [["Ratio", "Target", "What", "Input", "Ours", "Theirs", "Rival", "Peak MB", ""]]
    for case, result in sorted(results, key=lambda pair: -pair[1]["ratio"] / (pair[0].target or 1)):
        target = f"{'missed ' * (result['ratio'] > case.target)}{case.target:.2f}" if case.target else ""
        peaks = " / ".join(f"{peak / 2**20:.0f}" if peak else "-" for peak in result["peak_bytes"])
        peaks = peaks if any(result["peak_bytes"]) else ""
        times = map(duration, result["seconds"])
        rows.append(
            [
                f"{result['ratio']:.2f}",
                target,
                case.name,
                case.input,
                *times,
                case.rival,
                peaks,
                result["note"],
            ]
        )
    return table_lines(rows, right=[0, 1, 4, 5, 7])


def results_file(options: Namespace) -> Path:
    """Its name changes with whatever changes a time, so that no stale result is shown."""
    conditions = options.data, options.seed, options.avx2, options.repeats, options.cpu_time
    digest = hashlib.sha256(repr((conditions, describe_device("cpu"), versions())).encode())
    for folder in (FOLDER, Path(fw.__file__).parent):
        for file in sorted(folder.rglob("*.py")):
            digest.update(file.read_bytes())
    return options.out / f"results-{digest.hexdigest()[:12]}.jsonl"


def run(options: Namespace) -> int:
    bench = Bench(options.data, options.out.absolute(), options.seed, options.cpu_time)
    cases = [case for case in all_cases(bench) if options.only.search(f"{case.name}, {case.input}")]
    if not (cases := [case for case in cases if case.target or not options.targets]):
        sys.exit(f"error: no row matches {options.only.pattern!r}")
    title = f"{describe_device('cpu')}, {torch.backends.cpu.get_cpu_capability()}, seed {options.seed}"
    options.out.mkdir(parents=True, exist_ok=True)
    (file := results_file(options)).touch()
    kept = {}
    for line in file.read_text().splitlines():
        with suppress(ValueError):  # A run may be killed in the middle of a line.
            kept |= json.loads(line)

    results, skipped, failures = [], {}, []
    for number, case in enumerate(cases, 1):
        if (name := f"{case.name}, {case.input}") not in kept:
            try:
                kept[name] = measure(case, bench, options.repeats)
            except Missing as missing:
                skipped.setdefault(str(missing), {})[case.name] = None
                continue
            except Exception as error:
                failures.append(f"Failed: {name}: {failure_of(error)}")
                continue
            with file.open("a") as output:
                output.write("\n" + json.dumps({name: kept[name]}))
            print(f"{number}/{len(cases)}  {kept[name]['ratio']:.2f}  {name}", file=sys.stderr, flush=True)
        results.append((case, kept[name]))

    notes = [f"Skipped {'; '.join(names)}: {remedy}" for remedy, names in skipped.items()]
    if options.avx2:
        notes.append("ONNX Runtime has no setting that holds it to AVX2, so it uses all that is here.")
    legend = "A ratio is our time over the rival's. Peaks are of tensors, or of a whole process."
    print(title, legend, "", *table(results), "", *notes, *failures, f"Kept in {file}", sep="\n")
    return bool(failures)
