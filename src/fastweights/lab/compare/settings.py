"""What a comparison was asked to do. This module imports no torch, as the command line takes its defaults."""

import math
import multiprocessing
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from fastweights.common.errors import InputError
from fastweights.lab.training.settings import TrainingSettings

Part = Literal["train", "validation", "test"]
PARTS: tuple[Part, ...] = ("train", "validation", "test")
DOMAINS, CLASSES = "domains", "classes"  # the kinds of task that are sequences
RATE = "learning_rate"  # among the settings that are searched


@dataclass(frozen=True)
class Entry:
    """A `--model` or a `--task`: its `name` in the tables, its first word, and the settings after that.

    A tuple holds a task's values for each level or domain, or the values that a model's search tries.
    """

    name: str
    kind: str
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Training:
    """How every model is trained and scored on a task. A task may set any of these for itself."""

    steps: int = 1000
    batch_tokens: int = 1024
    scored_tokens: int = 32768
    optimizer: Any = TrainingSettings.optimizer
    weight_decay: float | None = None
    schedule: Any = TrainingSettings.schedule

    def __post_init__(self) -> None:
        for name in ("steps", "batch_tokens", "scored_tokens"):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise InputError(f"--{name.replace('_', '-')} is {value!r}; use a whole number of 1 or more")
        self.as_for_train()

    def as_for_train(self) -> TrainingSettings:
        return TrainingSettings(
            steps=self.steps, optimizer=self.optimizer, weight_decay=self.weight_decay, schedule=self.schedule
        )


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `fastweights compare`. docs/compare.md explains each."""

    models: list[Entry]
    tasks: list[Entry]
    preset: str = TrainingSettings.preset
    changes: dict[str, Any] = field(default_factory=dict)
    training: Training = field(default_factory=Training)
    learning_rates: tuple[float, ...] = (1e-3, 3e-3, 1e-2)
    widen: int = 0
    seeds: int = 3
    jobs: int = 1
    device: str = "auto"

    def __post_init__(self) -> None:
        for flag, entries, example in (("--model", self.models, "llama"), ("--task", self.tasks, "mqar")):
            if not (names := [entry.name for entry in entries]):
                raise InputError(f"there is no {flag}; give one or more, as in {flag} {example}")
            if twice := [name for name in names if names.count(name) > 1]:
                raise InputError(f"{flag} {twice[0]} is there twice; leave one out, or give it another name=")
        for name, least in (("widen", 0), ("seeds", 1), ("jobs", 1)):
            if getattr(self, name) < least:
                raise InputError(f"--{name} is {getattr(self, name)}; use {least} or more")
        check_rates(self.learning_rates)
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


def check_rates(rates: tuple[Any, ...]) -> tuple[float, ...]:
    if bad := [rate for rate in rates if isinstance(rate, str) or not 0 < rate < math.inf]:
        raise InputError(f"--learning-rates has {bad[0]}; use positive numbers")
    return tuple(map(float, rates))


@contextmanager
def blaming(flag: str, entry: Entry) -> Iterator[None]:
    """Turns a refusal of `entry`'s settings into one line that names the entry."""
    try:
        yield
    except (ValueError, TypeError) as error:
        reason = " ".join(str(error).split())
        remedy = "" if "; " in reason else "; check its settings"
        raise InputError(f"{flag} {entry.name}: {reason}{remedy}") from None
