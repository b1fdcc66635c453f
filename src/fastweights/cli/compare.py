"""`fastweights compare`: its options, and how a `--model` or a `--task` is written."""

import shlex
import sys
from functools import partial
from typing import Annotated, Any

from typer import Context, Option

from fastweights.cli.options import Device, Out, Recipe, expand_home
from fastweights.common.errors import InputError
from fastweights.common.options import parse_change
from fastweights.lab.compare.settings import DOMAINS, Entry, Settings, Training, prepare_workers

_models, _training, _search = (partial(Option, rich_help_panel=x) for x in ("Models", "Training", "Search"))
_PATHS = ("files", "validation", "test", "folder", "encoder")
# These are never numbers or levels.
_WORDS = ("name", "glob", "encoding", "text_key", "label_key", "memory", "rule", "mixer", "method")


def compare(
    context: Context,
    out: Out,
    models: Annotated[
        list[str] | None,
        Option(
            "--model",
            help="llama, mamba2, hope, a variant or a memory, with any settings, "
            'as in "mag rule=mine.py:Mine". For classes: least-squares, class-means or head. May repeat.',
            metavar="MODEL",
        ),
    ] = None,
    tasks: Annotated[
        list[str] | None,
        Option(
            "--task",
            help='A probe, as in "mqar pairs=4,8,16"; "text files=PATH"; a needle task; FILE.py:NAME; '
            'or a sequence, "domains files=PATH,PATH" or "classes files=FILE.csv". May repeat.',
            metavar="TASK",
        ),
    ] = None,
    recipe: Recipe = None,
    preset: Annotated[str, _models(help="Every model gets the parameters of this size.")] = Settings.preset,
    changes: Annotated[
        list[str] | None,
        _models(
            "--set", help="Change a setting in each model that has it. May repeat.", metavar="NAME=VALUE"
        ),
    ] = None,
    steps: Annotated[
        int, _training(help="Optimizer steps in a trial, or in each task of a sequence.")
    ] = Training.steps,
    batch_tokens: Annotated[int, _training(help="Tokens in a step, as whole rows.")] = Training.batch_tokens,
    scored_tokens: Annotated[
        int, _training(help="Tokens of each level to validate on, and to test on.")
    ] = Training.scored_tokens,
    optimizer: Annotated[str, _training(help="As in train.")] = Training.optimizer,
    weight_decay: Annotated[float | None, _training(help="As in train.", show_default="by optimizer")] = None,
    schedule: Annotated[str, _training(help="As in train.")] = Training.schedule,
    learning_rates: Annotated[
        str, _search(help="The peak rates to try with the first seed.", metavar="RATES")
    ] = ",".join(map(str, Settings.learning_rates)),
    widen: Annotated[
        int, _search(help="Try up to this many more rates, while the best is the lowest or the highest.")
    ] = Settings.widen,
    seeds: Annotated[int, _search(help="Seeds to train at the best rate.")] = Settings.seeds,
    jobs: Annotated[int, Option(help="Trials at once. Each of several has one thread.")] = Settings.jobs,
    device: Device = "auto",
) -> None:
    """Train models of equal size on the same tasks, over learning rates and seeds, and tabulate them."""
    # A --set that is typed adds to those of the recipe.
    inherited = (context.default_map or {}).get("changes", [])
    settings = Settings(
        models=[_parse_entry("--model", text) for text in models or ()],
        tasks=[_parse_entry("--task", text) for text in tasks or ()],
        preset=preset,
        changes=dict(parse_change("--set", text) for text in [*inherited, *(changes or ())]),
        training=Training(
            steps=steps,
            batch_tokens=batch_tokens,
            scored_tokens=scored_tokens,
            optimizer=optimizer,
            weight_decay=weight_decay,
            schedule=schedule,
        ),
        learning_rates=_parse_rates(learning_rates),
        widen=widen,
        seeds=seeds,
        jobs=jobs,
        device=device,
    )
    if jobs > 1:
        prepare_workers()
    from fastweights.lab.compare import run

    try:
        run.compare(settings, out)
    except KeyboardInterrupt:
        print("Stopped. The finished trials are kept, and the same command goes on.", file=sys.stderr)
        raise


def _parse_entry(flag: str, text: str) -> Entry:
    """Reads "mqar pairs=4,8 name='Two loads'". An entry without a name is called as it was typed."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""  # Windows' paths have backslashes.
    form = f'write a name and then any settings, as in {flag} "NAME SETTING=VALUE"'
    try:
        kind, *words = lexer
    except ValueError:
        raise InputError(f"{flag} {text!r} is empty, or leaves a quote open; {form}") from None
    settings: dict[str, Any] = {}
    for word in words:
        name, _, value = word.partition("=")
        if not value or (name := name.replace("-", "_")) in settings:
            raise InputError(f"in {flag} {text!r}, {name} has no value or comes twice; {form}")
        parts = tuple(parse_change(flag, f"{name}={part}")[1] for part in value.split(","))
        if name in _PATHS:
            several = kind == DOMAINS or name == "encoder"
            settings[name] = expand_home(tuple(value.split(",")) if several else value)
            if not all(settings[name]):
                raise InputError(f"in {flag} {text!r}, {name} has an empty path; put no space after a comma")
        elif name in _WORDS:
            settings[name] = value
        elif (
            parts[1:]
            and value[0] != "["
            and (flag == "--task" or all(isinstance(x, int | float) for x in parts))
        ):
            settings[name] = parts
        else:
            settings[name] = parse_change(flag, word)[1]
    return Entry(settings.pop("name", " ".join(text.split())), kind, settings)


def _parse_rates(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise InputError(f"--learning-rates is {text!r}; give numbers, as in 1e-3,3e-3,1e-2") from None
