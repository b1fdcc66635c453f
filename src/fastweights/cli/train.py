"""`fastweights train`."""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from fastweights.cli.options import BackendName, TrainingDtypeName, expand_home, parse_lengths, select_device
from fastweights.cli.recipe import load_recipe
from fastweights.common.errors import InputError
from fastweights.common.terminal import escaped, shell_path
from fastweights.data.tasks import BABI_TASKS
from fastweights.training import run
from fastweights.training.folder import RunFolder
from fastweights.training.settings import TASKS, Compute, Settings


def _text(help: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="Text", **more)


def _model(help: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="Model", **more)


def _tasks(help: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="Tasks", **more)


def _training(help: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="Training", **more)


def train(
    context: typer.Context,
    out: Annotated[Path, Option(help="A new folder for the model.", metavar="DIR", callback=expand_home)],
    texts: Annotated[
        list[str] | None,
        Argument(help="Text files, JSON Lines files or folders.", metavar="TEXT...", callback=expand_home),
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in DIR.")] = False,
    recipe: Annotated[
        Path | None,
        Option(help="A TOML file of options. Those typed here win.", is_eager=True, callback=load_recipe),
    ] = None,
    dataset: Annotated[
        str | None, _text("Stream this Hugging Face dataset, in place of TEXT.", callback=expand_home)
    ] = None,
    subset: Annotated[str | None, _text("The dataset's subset.")] = None,
    held_out: Annotated[
        list[str] | None,
        _text(
            "Score this file or folder; never train on it. May repeat.", metavar="PATH", callback=expand_home
        ),
    ] = None,
    held_out_share: Annotated[
        float, _text("Otherwise hold out this share of the end, up to 1 MB.")
    ] = Settings.held_out_share,
    glob: Annotated[str, _text("Which files to take from folders. ** is any depth.")] = Settings.glob,
    encoding: Annotated[str, _text("The files' encoding.")] = Settings.encoding,
    text_key: Annotated[str, _text("The key of the text in JSON Lines or a dataset.")] = Settings.text_key,
    tokenizer: Annotated[
        str, _text("bytes, a Hugging Face name, or a folder.", callback=expand_home)
    ] = Settings.tokenizer,
    preset: Annotated[str, _model("tiny, small, base, 170m, 340m, 400m or 760m.")] = Settings.preset,
    model: Annotated[str, _model("titans or hope.")] = Settings.model,
    variant: Annotated[
        str | None,
        _model(
            "Titans: mac, mag, mal or lmm; or a control, window or full. Hope: hope or attention.",
            show_default="mag, or hope",
        ),
    ] = None,
    changes: Annotated[
        list[str] | None,
        _model("Change a setting, as in memory_depth=3. May repeat.", "--set", metavar="NAME=VALUE"),
    ] = None,
    tasks: Annotated[
        list[str] | None,
        _tasks(f"One of {', '.join(TASKS)}. May repeat.", "--task", metavar="NAME", show_default="text"),
    ] = None,
    babi: Annotated[
        str | None, _tasks("bAbI's folder, for qa1 to qa5.", metavar="DIR", callback=expand_home)
    ] = None,
    guide: Annotated[
        float, _tasks("The weight of the loss that makes the last memory write values alone.")
    ] = Settings.guide,
    steps: Annotated[int, _training("Optimizer steps.")] = Settings.steps,
    length: Annotated[int, _training("Tokens in a row of a batch.")] = Settings.length,
    curriculum: Annotated[
        str | None, _training("Shorter lengths to train at first, as in 128,256.", metavar="LENGTHS")
    ] = None,
    carry: Annotated[
        int, _training("Batches that a sample lasts. State is carried between them, and gradients are not.")
    ] = Settings.carry,
    batch_size: Annotated[int, _training("Rows in a batch, over all processes.")] = Settings.batch_size,
    accumulate: Annotated[int, _training("Batches in a step.")] = Settings.accumulate,
    optimizer: Annotated[
        str, _training("adamw, sgd, muon, delta-gd, delta-momentum, deep-momentum or m3.")
    ] = Settings.optimizer,
    learning_rate: Annotated[
        float | None, _training("The peak rate.", show_default="by optimizer and width")
    ] = None,
    save_every: Annotated[int, _training("Steps between checkpoints.")] = Settings.save_every,
    seed: Annotated[int, _training("Seeds the weights and the order of samples.")] = Settings.seed,
    parallel: Annotated[str, _training("Under torchrun: ddp or fsdp.")] = Settings.parallel,
    gradient_checkpointing: Annotated[
        bool, _training("Save memory by running each block twice.")
    ] = Settings.gradient_checkpointing,
    backend: Annotated[
        BackendName, _training("How the memory runs. It is not saved, so --resume may change it.")
    ] = "auto",
    device: Annotated[
        str,
        _training(
            "cpu, cuda, cuda:1, mps and so on. auto takes a GPU if there is one.",
            metavar="NAME",
            callback=select_device,
        ),
    ] = "auto",
    dtype: Annotated[
        TrainingDtypeName, _training("The activations' type. auto is bfloat16 on a GPU that has it.")
    ] = "auto",
) -> None:
    """Train a model on your text, or to recall what is hidden in it, and measure what its memory adds."""
    try:
        metrics = run.train(out, _chosen_settings(context), resume, Compute(backend, device, dtype))
    except KeyboardInterrupt:
        if (folder := RunFolder(out)).plan_file.exists():
            print(f"Stopped. Next: {folder.resume_command()}", file=sys.stderr)
        raise
    if metrics is not None:
        _report(metrics, out)


def _chosen_settings(context: typer.Context) -> dict[str, Any]:
    """A resumed run takes what was not chosen from its folder, so defaults must not count as choices."""

    def given_by(source: str) -> dict[str, Any]:
        return {
            name: value
            for name, value in context.params.items()
            if name not in ("out", "resume", "recipe", "backend", "device", "dtype")
            and getattr(context.get_parameter_source(name), "name", None) == source
            and value not in (None, ())
        }

    typed, recipe = given_by("COMMANDLINE"), given_by("DEFAULT_MAP")
    if "texts" in typed or "dataset" in typed:
        recipe = {name: value for name, value in recipe.items() if name not in ("dataset", "subset")}
    options = recipe | typed

    def absolute(path: str) -> str:
        return str(Path(path).absolute())

    # A --set that is typed adds to those of the recipe.
    inherited = (context.default_map or {}).get("changes", [])
    conversions: dict[str, Callable[[Any], Any]] = {
        "texts": lambda paths: list(map(absolute, paths)),
        "held_out": lambda paths: list(map(absolute, paths)),
        "babi": absolute,
        "dataset": lambda name: absolute(name) if name and Path(name).is_dir() else name,
        "tasks": list,
        "curriculum": partial(parse_lengths, "--curriculum"),
        "changes": lambda changes: dict(map(_parse_change, [*inherited, *changes])),
    }
    return options | {
        name: convert(options[name]) for name, convert in conversions.items() if name in options
    }


def _report(metrics: dict[str, Any], out: Path) -> None:
    print("{variant}: {parameters:,} parameters, {training_tokens:,} training tokens".format_map(metrics))
    next_step = f'generate {shell_path(out)} "Once upon a time"'
    if metrics["bits_per_byte"] is not None:
        print(f"Bits per byte on {metrics['held_out_bytes']:,} held-out bytes (lower is better):")
        _print_with_control(metrics["bits_per_byte"], metrics["bits_per_byte_without_writes"], ".4f")
    for task, share in (metrics.get("recall") or {}).items():
        print(f"Exact answers to {task} in the held-out text, at the training length:")
        _print_with_control(share, (metrics["recall_without_writes"] or {}).get(task), ".0%")
        command = "babilong --babi DIR" if task in BABI_TASKS else "needle"
        next_step = f"eval {command} {shell_path(out)} --task {task}"
    print(f"Loss plot: {escaped(out / 'loss.png')}")
    print(f"Next: fastweights {next_step}")


def _print_with_control(writing: float, not_writing: float | None, style: str) -> None:
    if not_writing is None:
        print(f"  without memory      {writing:{style}}")
    else:
        print(f"  memory writing      {writing:{style}}")
        print(f"  memory not writing  {not_writing:{style}}")


def _parse_change(change: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in change.partition("="))
    if not equals:
        raise InputError(f"--set {change} has no value; write --set NAME=VALUE")
    try:
        return name.replace("-", "_"), json.loads(value.lower())
    except ValueError:
        return name.replace("-", "_"), value
