"""`fastweights train`: its options, recipes, and the report at the end.

A recipe is a TOML file of options, under the names that they are typed with. An option that is typed wins
over the recipe, and the recipe wins over the defaults.
"""

import json
import re
import sys
import tomllib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from fastweights.cli.options import (
    PLAIN_HELP,
    BackendName,
    MixerCode,
    RuleCode,
    TrainingDtypeName,
    expand_home,
    parse_lengths,
    select_device,
)
from fastweights.common.errors import InputError
from fastweights.common.plugins import names_code
from fastweights.common.terminal import escaped, shell_path
from fastweights.lab.samples.tasks import BABI_TASKS, LISTINGS
from fastweights.lab.training import run
from fastweights.lab.training.code import code_flags
from fastweights.lab.training.folder import RunFolder
from fastweights.lab.training.settings import (
    AUTOMATIC,
    NOT_WITH_INIT,
    OPTIMIZERS,
    TASKS,
    TRACKERS,
    Compute,
    TrainingSettings,
    check_option,
)

# Options, by their panel in --help.
_text, _model, _tasks, _training, _watching = (
    partial(Option, rich_help_panel=panel)
    for panel in ("Text", "Model", "Tasks", "Training", "Watching the run")
)


def load_recipe(context: typer.Context, file: Path | None) -> Path | None:
    """Makes the recipe's values the command's defaults, so that they are checked like typed ones."""
    if file is None:
        return None
    file = expand_home(file)
    try:
        recipe = tomllib.loads(Path(file).read_text("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{file} is not TOML in UTF-8 ({error}); fix the recipe") from None
    options = {
        parameter.opts[0].removeprefix("--"): parameter
        for parameter in context.command.params
        if parameter.opts[0].startswith("--") and parameter.name not in ("recipe", "resume", "accept_edits")
    }
    defaults = context.default_map = {}
    for key, value in recipe.items():
        if (parameter := options.get(key.replace("_", "-"))) is None:
            raise InputError(f"{file} has an unknown option {key!r}; choose from {', '.join(options)}")
        if isinstance(value, dict):
            value = [f"{name}={_as_typed(setting)}" for name, setting in value.items()]
        parts = list(map(_as_typed, value if isinstance(value, list) else [value]))
        if any("\0" in part for part in parts):
            raise InputError(f"{file} has a NUL character in {key!r}; remove it")
        if parts:
            defaults[str(parameter.name)] = parts if parameter.multiple else ",".join(parts)
    return file


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def train(
    context: typer.Context,
    out: Annotated[Path, Option(help="A new folder for the model.", metavar="DIR", callback=expand_home)],
    texts: Annotated[
        list[str] | None,
        Argument(help="Text files, JSON Lines files or folders.", metavar="TEXT...", callback=expand_home),
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on with the run in DIR. More --steps extend a finished one.")
    ] = False,
    accept_edits: Annotated[
        bool, Option("--accept-edits", help="With --resume, go on although your own code has changed.")
    ] = False,
    recipe: Annotated[
        Path | None,
        Option(help="A TOML file of options. Those typed here win.", is_eager=True, callback=load_recipe),
    ] = None,
    dataset: Annotated[
        str | None, _text(help="Stream this Hugging Face dataset, in place of TEXT.", callback=expand_home)
    ] = None,
    subset: Annotated[str | None, _text(help="The dataset's subset.")] = None,
    held_out: Annotated[
        list[str] | None,
        _text(
            help="Score this file or folder; never train on it. May repeat.",
            metavar="PATH",
            callback=expand_home,
        ),
    ] = None,
    held_out_share: Annotated[
        float, _text(help="Otherwise hold out this share of the end, up to 1 MB.")
    ] = TrainingSettings.held_out_share,
    glob: Annotated[
        str, _text(help="Which files to take from folders. ** is any depth.")
    ] = TrainingSettings.glob,
    encoding: Annotated[str, _text(help="The files' encoding.")] = TrainingSettings.encoding,
    text_key: Annotated[
        str, _text(help="The key of the text in JSON Lines or a dataset.")
    ] = TrainingSettings.text_key,
    plain: Annotated[bool, _text("--plain", help=PLAIN_HELP)] = TrainingSettings.plain,
    tokenizer: Annotated[
        str,
        _text(help="bytes, bpe:SIZE to train one, a Hugging Face name, or a folder.", callback=expand_home),
    ] = TrainingSettings.tokenizer,
    init_from: Annotated[
        str | None,
        _model(
            help="Start from the weights and the tokenizer of this run or saved model.",
            metavar="DIR",
            callback=expand_home,
        ),
    ] = None,
    dreams: Annotated[
        float,
        _model(help="With --init-from, forget less: the weight of a loss on text that it writes. Try 1."),
    ] = TrainingSettings.dreams,
    base: Annotated[
        str | None,
        _model(
            help="Train only a memory, attached to this frozen model: a folder, or a Hugging Face name.",
            metavar="NAME",
            callback=expand_home,
        ),
    ] = None,
    preset: Annotated[
        str, _model(help="tiny, small, base, 170m, 340m, 400m or 760m.")
    ] = TrainingSettings.preset,
    model: Annotated[str, _model(help="titans or hope.")] = TrainingSettings.model,
    variant: Annotated[
        str | None,
        _model(
            help="Titans: mac, mag, mal or lmm; or a control, window or full. Hope: hope or attention.",
            show_default="mag, or hope",
        ),
    ] = None,
    changes: Annotated[
        list[str] | None,
        _model(
            "--set",
            help="Change a setting, as in memory_depth=3, or window=256 with --base. May repeat.",
            metavar="NAME=VALUE",
        ),
    ] = None,
    memory: Annotated[
        str | None,
        _model(
            help="A shipped memory, such as gated-deltanet or lact; or your own, as FILE.py:NAME.",
            metavar="NAME",
            show_default="Titans' own",
        ),
    ] = None,
    rule: RuleCode = None,
    mixers: MixerCode = None,
    tasks: Annotated[
        list[str] | None,
        _tasks(
            "--task",
            help=f"One of {', '.join(TASKS)}; or your own, as FILE.py:NAME. May repeat.",
            metavar="NAME",
            show_default="text",
        ),
    ] = None,
    babi: Annotated[
        str | None, _tasks(help="bAbI's folder, for qa1 to qa5.", metavar="DIR", callback=expand_home)
    ] = None,
    guide: Annotated[
        float, _tasks(help="The weight of a loss that teaches the last memory to write only a task's values.")
    ] = TrainingSettings.guide,
    guide_all: Annotated[
        bool, _tasks("--guide-all", help="Teach every memory so, for questions that chain several facts.")
    ] = TrainingSettings.guide_all,
    write_cost: Annotated[
        float,
        _tasks(help="The weight of a loss on every write. Unlike the guide, it knows nothing of values."),
    ] = TrainingSettings.write_cost,
    steps: Annotated[int, _training(help="Optimizer steps.")] = TrainingSettings.steps,
    length: Annotated[int, _training(help="Tokens in a row of a batch.")] = TrainingSettings.length,
    curriculum: Annotated[
        str | None, _training(help="Shorter lengths to train at first, as in 128,256.", metavar="LENGTHS")
    ] = None,
    carry: Annotated[
        int,
        _training(
            help="Make each sample this many batches long. State passes between them, and gradients do not."
        ),
    ] = TrainingSettings.carry,
    batch_size: Annotated[
        int, _training(help="Rows in a batch, over all processes.")
    ] = TrainingSettings.batch_size,
    accumulate: Annotated[int, _training(help="Batches in a step.")] = TrainingSettings.accumulate,
    optimizer: Annotated[
        str, _training(help=f"One of {', '.join(OPTIMIZERS)}.")
    ] = TrainingSettings.optimizer,
    learning_rate: Annotated[
        float | None, _training(help="The peak rate.", show_default="by optimizer and width")
    ] = None,
    weight_decay: Annotated[
        float | None,
        _training(help="Biases and norms have none.", show_default="0.1 for adamw and muon, else 0"),
    ] = None,
    schedule: Annotated[
        str,
        _training(help="wsd (the rate holds, then falls over the second half), cosine, linear or constant."),
    ] = TrainingSettings.schedule,
    warmup: Annotated[
        int | None,
        _training(help="Steps in which the rate rises to its peak.", show_default="5% of the steps"),
    ] = None,
    validate_every: Annotated[
        int, _watching(help="Steps between scores on a part of the held-out text. 0 is never.")
    ] = TrainingSettings.validate_every,
    validation_tokens: Annotated[
        int, _watching(help="The size of that part, for each task.")
    ] = TrainingSettings.validation_tokens,
    # Not --log, which torchrun would take for an abbreviation of its own options.
    trackers: Annotated[
        list[str] | None,
        _watching(
            "--tracker",
            help="Log to tensorboard, wandb or none. May repeat, and --resume may change it.",
            metavar="NAME",
        ),
    ] = None,
    save_every: Annotated[int, _training(help="Steps between checkpoints.")] = TrainingSettings.save_every,
    seed: Annotated[
        int, _training(help="Seeds the weights and the order of samples.")
    ] = TrainingSettings.seed,
    parallel: Annotated[str, _training(help="Under torchrun: ddp or fsdp.")] = TrainingSettings.parallel,
    gradient_checkpointing: Annotated[
        bool, _training(help="Save memory by running each block twice.")
    ] = TrainingSettings.gradient_checkpointing,
    backend: Annotated[
        BackendName, _training(help="How the memory runs. It is not saved, so --resume may change it.")
    ] = "auto",
    device: Annotated[
        str,
        _training(
            help="cpu, cuda, cuda:1, mps and so on. auto takes a GPU if there is one.",
            metavar="NAME",
            callback=select_device,
        ),
    ] = "auto",
    dtype: Annotated[
        TrainingDtypeName, _training(help="The activations' type. auto is bfloat16 on a GPU that has it.")
    ] = "auto",
) -> None:
    """Train a model on your text, or to recall what is hidden in it, and measure what its memory adds."""
    options = _chosen_settings(context)
    compute = Compute(backend, device, dtype, _trackers(trackers), accept_edits)
    try:
        metrics = run.train(out, options, resume, compute)
    except KeyboardInterrupt:
        if (folder := RunFolder(out)).has_plan() and not folder.is_finished():
            print(f"Stopped. Next: {run.resume_command(folder, options)}", file=sys.stderr)
        raise
    if metrics is not None:
        _report(metrics, out, options)


def _trackers(names: list[str] | None) -> tuple[str, ...] | None:
    if not names or names == ["none"]:
        return () if names else None
    for name in names:
        check_option("tracker", name, TRACKERS)
    return tuple(names)


def _chosen_settings(context: typer.Context) -> dict[str, Any]:
    """The settings that were typed or in the recipe. A resumed run has its own in place of the defaults."""

    def given_by(source: str) -> dict[str, Any]:
        return {
            name: value
            for name, value in context.params.items()
            if name not in ("out", "resume", "recipe", *vars(AUTOMATIC))
            and getattr(context.get_parameter_source(name), "name", None) == source
            and value not in (None, ())
        }

    typed, recipe = given_by("COMMANDLINE"), given_by("DEFAULT_MAP")
    if "texts" in typed or "dataset" in typed:
        recipe = {name: value for name, value in recipe.items() if name not in ("dataset", "subset")}
    if "memory" in typed or "rule" in typed:  # A run has one of the two.
        recipe = {name: value for name, value in recipe.items() if name not in ("memory", "rule")}
    if "init_from" in typed:  # So a model can go on with the recipe that made it.
        settled = [*NOT_WITH_INIT, *["memory"] * (not names_code(recipe.get("memory", "")))]
        recipe = {name: value for name, value in recipe.items() if name not in settled}
    if "held_out" in typed:
        recipe.pop("held_out_share", None)
    options = recipe | typed

    def absolute(path: str) -> str:
        return str(Path(path).absolute())

    def absolute_if_folder(name: str) -> str:
        return absolute(name) if name and Path(name).is_dir() else name

    # A --set that is typed adds to those of the recipe.
    inherited = (context.default_map or {}).get("changes", [])
    conversions: dict[str, Callable[[Any], Any]] = {
        "texts": lambda paths: list(map(absolute, paths)),
        "held_out": lambda paths: list(map(absolute, paths)),
        "babi": absolute,
        "init_from": absolute,
        "dataset": absolute_if_folder,
        "base": absolute_if_folder,
        "tasks": list,
        "mixers": list,
        "curriculum": partial(parse_lengths, "--curriculum"),
        "changes": lambda changes: dict(map(parse_change, [*inherited, *changes])),
    }
    return options | {
        name: convert(options[name]) for name, convert in conversions.items() if name in options
    }


def _report(metrics: dict[str, Any], out: Path, options: dict[str, Any]) -> None:
    print("{variant}: {parameters:,} parameters, {training_tokens:,} training tokens".format_map(metrics))
    code = code_flags({name: value for name, value in options.items() if name != "tasks"})
    # For `generate`, --memory is a reader's folder.
    next_step = f'generate {shell_path(out)} "Once upon a time"' + re.sub(
        "^ --memory ", " --model-memory ", code
    )
    if metrics["bits_per_byte"] is not None:
        print(f"Bits per byte on {metrics['held_out_bytes']:,} held-out bytes (lower is better):")
        _print_with_control(metrics["bits_per_byte"], metrics["bits_per_byte_without_writes"], ".4f")
    for task, share in (metrics.get("recall") or {}).items():
        what = (
            "Score of" if names_code(task) else "Values found for" if task in LISTINGS else "Exact answers to"
        )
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


def parse_change(change: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in change.partition("="))
    if not equals:
        raise InputError(f"--set {change} has no value; write --set NAME=VALUE")
    # Lower case is for True and False, and must not reach the names in a list.
    for text in (value, value.lower()):
        with suppress(ValueError):
            return name.replace("-", "_"), json.loads(text)
    return name.replace("-", "_"), value
