"""The options of `fastweights compare`, and how a `--model` or a `--task` is written. It needs no torch."""

import multiprocessing
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Self

from fastweights.common.checks import Count, Positive, Size, check_fields
from fastweights.common.errors import InputError
from fastweights.common.options import device_option, expand_home, option, parse_change
from fastweights.lab.training.settings import AS_SET, OptimizerOptions

Part = Literal["train", "validation", "test"]
PARTS: tuple[Part, ...] = ("train", "validation", "test")
DOMAINS, CLASSES = "domains", "classes"  # the kinds of task that are sequences
RATE = "learning_rate"  # among the settings that are searched
_PATHS = ("files", "validation", "test", "folder", "encoder")
# These are never numbers or levels.
_WORDS = ("name", "glob", "encoding", "text_key", "label_key", "memory", "rule", "mixer", "method")


@dataclass(frozen=True)
class Entry:
    """A `--model` or a `--task`: its `name` in the tables, its first word, and the settings after that.

    A tuple holds a task's values for each level or domain, or the values that a model's search tries.
    """

    name: str
    kind: str
    settings: dict[str, Any]

    @classmethod
    def parse(cls, flag: str, text: str) -> Self:
        """Reads "mqar pairs=4,8 name='Two loads'". An entry without a name is called as it was typed."""
        lexer = shlex.shlex(text, posix=True)
        lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""  # for Windows' backslashes
        form = f'write a name and then any settings, as in {flag} "NAME SETTING=VALUE"'
        try:
            kind, *words = lexer
        except ValueError:
            raise InputError(f"{flag} {text!r} is empty, or leaves a quote open; {form}") from None
        settings: dict[str, Any] = {}
        for name, _, value in (word.partition("=") for word in words):
            if not value or (name := name.replace("-", "_")) in settings:
                raise InputError(f"in {flag} {text!r}, {name} has no value or comes twice; {form}")
            whole, *parts = (parse_change(flag, f"{name}={x}")[1] for x in (value, *value.split(",")))
            if name in _PATHS:
                several = kind == DOMAINS or name == "encoder"
                if several and "" in parts:
                    raise InputError(f"{flag} {text!r} has an empty path; put no space after a comma")
                settings[name] = expand_home(tuple(value.split(",")) if several else value)
            elif name in _WORDS:
                settings[name] = value
            else:  # Commas between a model's words belong to one value, as in layer_pattern=lmm,full.
                several = flag == "--task" or all(isinstance(x, int | float) for x in parts)
                settings[name] = tuple(parts) if several and parts[1:] and value[0] != "[" else whole
        return cls(settings.pop("name", " ".join(text.split())), kind, settings)


def _parse_rates(flag: str, text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise InputError(f"{flag} is {text!r}; give numbers, as in 1e-3,3e-3,1e-2") from None


_models, _training, _search = (partial(option, panel=x) for x in ("Models", "Training", "Search"))
_entries = partial(option, [], metavar="WORDS", parse=Entry.parse)


@dataclass(frozen=True, kw_only=True)
class Training(OptimizerOptions):
    """How every model is trained and scored on a task. A task may set any of these for itself."""

    steps: Size = _training(1000, "Optimizer steps in a trial, or in each task of a sequence.")
    batch_tokens: Size = _training(1024, "Tokens in a step, as whole rows.")
    scored_tokens: Size = _training(32768, "Tokens of each level to validate on, and to test on.")

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True, kw_only=True)
class Settings:
    models: list[Entry] = _entries(
        'llama, mamba2, hope, a variant or a memory, with any settings, as in "mag rule=mine.py:Mine". '
        "For classes: least-squares, class-means or head. May repeat.",
        flag="--model",
    )
    tasks: list[Entry] = _entries(
        'A probe, as in "mqar pairs=4,8,16"; "text files=PATH"; a needle task; FILE.py:NAME; '
        'or a sequence, "domains files=PATH,PATH" or "classes files=FILE.csv". May repeat.',
        flag="--task",
    )
    preset: str = _models("tiny", "Every model gets the parameters of this size.")
    changes: dict[str, Any] = _models({}, "Change a setting in each model that has it. May repeat.", **AS_SET)
    training: Training = field(default_factory=Training)
    learning_rates: Sequence[Positive] = _search(
        (1e-3, 3e-3, 1e-2), "The peak rates to try with the first seed.", metavar="RATES", parse=_parse_rates
    )
    widen: Count = _search(0, "Try up to this many more rates, while the best is the lowest or the highest.")
    seeds: Size = _search(3, "Seeds to train at the best rate.")
    jobs: Size = option(1, "Trials at once. Each of several has one thread.")
    device: str = device_option()

    def __post_init__(self) -> None:
        for flag, entries, example in (("--model", self.models, "llama"), ("--task", self.tasks, "mqar")):
            if not (names := [entry.name for entry in entries]):
                raise InputError(f"there is no {flag}; give one or more, as in {flag} {example}")
            if twice := [name for name in names if names.count(name) > 1]:
                raise InputError(f"{flag} {twice[0]} is there twice; leave one out, or give it another name=")
        if self.widen and len(set(self.learning_rates)) < 2:
            raise InputError("--widen goes on by the step between two rates; give more --learning-rates")


def prepare_workers() -> Any:
    """The context in which `--jobs` start. Call this before importing torch, so the two imports overlap.

    On Linux, one clean process imports the libraries, and every job is a fork of it.
    """
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload(["fastweights.lab.compare.run"])
    forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")
