"""`fastweights plot`: several training runs on one figure."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from fastweights.cli.options import expand_home
from fastweights.common.errors import InputError
from fastweights.common.files import replacing
from fastweights.common.terminal import escaped, table_lines

_SUFFIXES = (".png", ".svg", ".pdf")


def plot(
    runs: Annotated[
        list[Path], Argument(help="Folders of runs, finished or not.", metavar="RUN...", callback=expand_home)
    ],
    out: Annotated[
        Path, Option(help=f"The picture: {', '.join(_SUFFIXES)}.", metavar="FILE", callback=expand_home)
    ] = Path("runs/plot.png"),
    by: Annotated[Literal["steps", "tokens"], Option(help="What the horizontal axis counts.")] = "steps",
    from_step: Annotated[int, Option(min=0, help="Leave out the steps before this one.")] = 0,
) -> None:
    """Draw the training and validation curves of runs on one figure."""
    from fastweights.lab.training.folder import RunFolder

    if out.suffix.lower() not in _SUFFIXES:
        raise InputError(f"--out is {out}; name a file that ends in {' or '.join(_SUFFIXES)}")
    folders = {escaped(run): RunFolder(run) for run in runs}
    for folder in folders.values():
        if not folder.has_plan():
            raise InputError(f"{folder.path} holds no run; give the --out of a train command")
    tokens = {name: folder.read_plan().settings.tokens_by_step() for name, folder in folders.items()}
    results = {name: _results(folder) for name, folder in folders.items()}
    if from_step > (last := max(result["steps"] for result in results.values())):
        raise InputError(f"--from-step is {from_step}, and no run has come that far; use {last} or less")
    from fastweights.lab.plots import plot_runs, save_figure
    from fastweights.lab.result_files import result_folder

    with result_folder(out.parent), replacing(out) as draft:
        save_figure(plot_runs(results, tokens if by == "tokens" else None, from_step), draft)
    rows = [["run", "steps", "tokens", "held-out bits per byte", "recall"]]
    for name, result in results.items():
        steps, bits = result["steps"], result.get("bits_per_byte")
        recall = ", ".join(f"{task} {share:.0%}" for task, share in (result.get("recall") or {}).items())
        done = f"{steps:,}" + ("" if "variant" in result else f" of {len(tokens[name]) - 1:,}")
        score = "-" if bits is None else f"{bits:.4f}"
        rows.append([name, done, f"{tokens[name][steps]:,}", score, recall or "-"])
    print("\n".join(table_lines(rows, right=(1, 2, 3))))
    print(f"Plot: {escaped(out)}")


def _results(folder: Any) -> dict[str, Any]:
    """A finished run's metrics, or else its `steps` and curves at the newest checkpoint."""
    if folder.is_finished():
        return folder.read_metrics(with_model=False) | {"steps": folder.read_plan().settings.steps}
    if not folder.has_checkpoints():
        raise InputError(f"the run in {folder.path} has no checkpoint yet; wait for one, or leave it out")
    from fastweights.lab.training.fit import curves_so_far

    return curves_so_far(folder)
