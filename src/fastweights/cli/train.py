"""`fastweights train`, and its report at the end. `TrainingSettings` and `Compute` declare its options."""

import re
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fastweights.cli.options import Given, Recipe, expand_home, with_options
from fastweights.common.plugins import names_code
from fastweights.common.terminal import escaped, shell_path
from fastweights.lab.samples.tasks import BABI_TASKS, LISTINGS
from fastweights.lab.training.code import code_flags
from fastweights.lab.training.settings import NOT_WITH_INIT, Compute, TrainingSettings


@with_options()
def train(
    out: Annotated[Path, Option(help="A new folder for the model.", metavar="DIR", callback=expand_home)],
    given: Given[TrainingSettings],
    compute: Compute,
    resume: Annotated[
        bool, Option("--resume", help="Go on with the run in DIR. More --steps extend a finished one.")
    ] = False,
    recipe: Recipe = None,
) -> None:
    """Train a model on your text, or to recall what is hidden in it, and measure what its memory adds."""
    from fastweights.lab.training import run
    from fastweights.lab.training.folder import RunFolder

    options = _chosen_settings(given)
    try:
        metrics = run.train(out, options, resume, compute)
    except KeyboardInterrupt:
        if (folder := RunFolder(out)).has_plan() and not folder.is_finished():
            print(f"Stopped. Next: {folder.resume_command()}{code_flags(options)}", file=sys.stderr)
        raise
    if metrics is not None:
        _report(metrics, out, options)


def _chosen_settings(given: Given[TrainingSettings]) -> dict[str, Any]:
    """`given` with absolute paths, and without what the recipe has in place of a typed option."""
    replaced = set()
    if given.typed & {"texts", "dataset"}:
        replaced |= {"dataset", "subset"}
    if given.typed & {"memory", "rule"}:  # A run has one of the two.
        replaced |= {"memory", "rule"}
    if "init_from" in given.typed:  # So a model can go on with the recipe that made it.
        replaced |= {*NOT_WITH_INIT} if names_code(given.get("memory", "")) else {*NOT_WITH_INIT, "memory"}
    if "held_out" in given.typed:
        replaced.add("held_out_share")
    options = {name: value for name, value in given.items() if name in given.typed or name not in replaced}
    for name, value in options.items():
        if name in ("texts", "held_out"):
            options[name] = [str(Path(path).absolute()) for path in value]
        elif name in ("babi", "init_from") or (
            name in ("dataset", "base") and value and Path(value).is_dir()
        ):
            options[name] = str(Path(value).absolute())
    return options


def _report(metrics: dict[str, Any], out: Path, options: dict[str, Any]) -> None:
    print("{variant}: {parameters:,} parameters, {training_tokens:,} training tokens".format_map(metrics))
    code = code_flags({name: value for name, value in options.items() if name != "tasks"})
    # For `generate`, --memory is a reader's folder.
    renamed = re.sub("^ --memory ", " --model-memory ", code)
    next_step = f'generate {shell_path(out)} "Once upon a time"{renamed}'
    if metrics["bits_per_byte"] is not None:
        print(f"Bits per byte on {metrics['held_out_bytes']:,} held-out bytes (lower is better):")
        _print_with_control(metrics["bits_per_byte"], metrics["bits_per_byte_without_writes"], ".4f")
    for task, share in (metrics["recall"] or {}).items():
        what = "Values found for" if task in LISTINGS else "Exact answers to"
        what = "Score of" if names_code(task) else what
        print(f"{what} {escaped(task)} in the held-out text, at the training length:")
        _print_with_control(share, (metrics["recall_without_writes"] or {}).get(task), ".0%")
        command = "babilong --babi DIR" if task in BABI_TASKS else "needle"
        next_step = f"eval {command} {shell_path(out)} --task {shell_path(task)}{code}"
    print(f"Loss plot: {escaped(out / 'loss.png')}")
    print(f"Next: fastweights {next_step}")


def _print_with_control(writing: float, not_writing: float | None, style: str) -> None:
    if not_writing is None:
        print(f"  without memory      {writing:{style}}")
    else:
        print(f"  memory writing      {writing:{style}}")
        print(f"  memory not writing  {not_writing:{style}}")
