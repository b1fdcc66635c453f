"""`fastweights train`."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from fastweights._errors import InputError
from fastweights.training import _run
from fastweights.training._folder import RunFolder
from fastweights.training._settings import Settings


def _text(help: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="Text", **more)


def _model(help: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="Model", **more)


def _training(help: str, **more: Any) -> Any:
    return Option(help=help, rich_help_panel="Training", **more)


def train(
    context: typer.Context,
    out: Annotated[Path, Option(help="A new folder for the model.", metavar="DIR")],
    texts: Annotated[
        list[str] | None, Argument(help="Text files, JSON Lines files or folders.", metavar="TEXT...")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in DIR.")] = False,
    held_out: Annotated[
        list[str] | None, _text("Score this file or folder; never train on it. May repeat.", metavar="PATH")
    ] = None,
    held_out_share: Annotated[
        float, _text("Otherwise hold out this share of the end, up to 1 MB.")
    ] = Settings.held_out_share,
    glob: Annotated[str, _text("Which files to take from folders.")] = Settings.glob,
    encoding: Annotated[str, _text("The files' encoding.")] = Settings.encoding,
    text_key: Annotated[str, _text("The key of the text in JSON Lines.")] = Settings.text_key,
    tokenizer: Annotated[str, _text("bytes, a Hugging Face name, or a folder.")] = Settings.tokenizer,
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
    steps: Annotated[int, _training("Optimizer steps.")] = Settings.steps,
    length: Annotated[int, _training("Tokens in a sample.")] = Settings.length,
    batch_size: Annotated[int, _training("Samples in a batch.")] = Settings.batch_size,
    accumulate: Annotated[int, _training("Batches in a step.")] = Settings.accumulate,
    optimizer: Annotated[
        str, _training("adamw, sgd, muon, delta-gd, delta-momentum, deep-momentum or m3.")
    ] = Settings.optimizer,
    learning_rate: Annotated[
        float | None, _training("The peak rate.", show_default="by optimizer and width")
    ] = None,
    save_every: Annotated[int, _training("Steps between checkpoints.")] = Settings.save_every,
    seed: Annotated[int, _training("Seeds the weights and the order of samples.")] = Settings.seed,
) -> None:
    """Train a model on your text, and measure what its memory adds."""
    # A resumed run takes what was not typed from its folder, so defaults must not count as choices.
    options = {
        name: value
        for name, value in context.params.items()
        if name not in ("out", "resume")
        and getattr(context.get_parameter_source(name), "name", None) == "COMMANDLINE"
    }
    for name, paths in (("texts", texts), ("held_out", held_out)):
        options.pop(name, None)
        if paths:
            options[name] = [str(Path(path).absolute()) for path in paths]
    if changes:
        options["changes"] = dict(map(_parse_change, changes))

    try:
        metrics = _run.train(out, options, resume)
    except KeyboardInterrupt:
        if RunFolder(out).plan_file.exists():
            print(f"Stopped. Next: fastweights train --out {shlex.quote(str(out))} --resume", file=sys.stderr)
        raise

    print("{variant}: {parameters:,} parameters, {training_tokens:,} training tokens".format_map(metrics))
    print(f"Bits per byte on {metrics['held_out_bytes']:,} held-out bytes (lower is better):")
    if (not_writing := metrics["bits_per_byte_without_writes"]) is None:
        print(f"  without memory      {metrics['bits_per_byte']:.4f}")
    else:
        print(f"  memory writing      {metrics['bits_per_byte']:.4f}")
        print(f"  memory not writing  {not_writing:.4f}")
    print(f"Loss plot: {out / 'loss.png'}")
    print(f'Next: fastweights generate {shlex.quote(str(out))} "Once upon a time"')


def _parse_change(change: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in change.partition("="))
    if not equals:
        raise InputError(f"--set {change} has no value; write --set NAME=VALUE")
    try:
        return name.replace("-", "_"), json.loads(value.lower())
    except ValueError:
        return name.replace("-", "_"), value
