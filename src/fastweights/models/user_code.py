"""From the flags `--memory`, `--rule` and `--mixer` to the arguments of `preset`, `build` and a loader.

A config only describes a user's parts. Their code comes from what the user names in this command.
"""

import inspect
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from fastweights.common.errors import InputError, first_line
from fastweights.common.integrity import UNREADABLE, RunPaths
from fastweights.common.plugins import load_object
from fastweights.common.sources import code_digests
from fastweights.layers import NeuralMemory
from fastweights.models.settings import MIXER_NAME
from fastweights.models.user_parts import CodeError
from fastweights.ops import Rule


@dataclass(frozen=True)
class UserCode:
    """The flags as they were typed. Nothing is loaded until `arguments` is called.

    Attributes:
        memory: names what makes a `NeuralMemory` from that class's arguments.
        rule: names a rule, or its class, for the built-in memory.
        mixers: each is `[NAME=]FILE.py:OBJECT`. `layer_pattern` calls it NAME, or else OBJECT.
        memory_flag: the first flag's name, for messages.
    """

    memory: str | None = None
    rule: str | None = None
    mixers: Sequence[str] | None = None
    memory_flag: str = "--memory"

    def __bool__(self) -> bool:
        return self.memory is not None or self.rule is not None or bool(self.mixers)

    def arguments(self) -> dict[str, Any]:
        """`memory` and `mixers`, where they were given, as `preset`, `build` and a model take them."""
        if self.memory is not None and self.rule is not None:
            raise InputError(f"there are both {self.memory_flag} and --rule; set the rule in your memory")
        arguments: dict[str, Any] = {}
        if self.memory is not None:
            usage = "partial(NeuralMemory, structure=...)"
            arguments["memory"] = _load_maker(self.memory_flag, self.memory, usage, chunk_size=64)
        if self.rule is not None:
            arguments["memory"] = partial(NeuralMemory, rule=_load_rule(self.rule))
        for given in self.mixers or ():
            named = re.fullmatch(f"({MIXER_NAME})=(.*)", given)
            name, reference = named.groups() if named else (given.rpartition(":")[2], given)
            if name in (mixers := arguments.setdefault("mixers", {})):
                raise InputError(f"two mixers are called {name}; name one, as in --mixer other={reference}")
            mixers[name] = _load_maker("--mixer", reference, "a module's class")
        return arguments

    def arguments_for(self, config: Any) -> dict[str, Any]:
        """`arguments` for a saved model of any kind. A flag that would change the model is refused."""
        flags = {
            self.memory_flag: (self.memory, "custom_memory"),
            "--rule": (self.rule, "custom_memory"),
            "--mixer": (self.mixers or None, "custom_mixers"),
        }
        for flag, (given, record) in flags.items():
            if given is not None and not getattr(config, record, None):
                raise InputError(f"this model was made without {flag}; leave that out")
        arguments = self.arguments()
        if self:
            self._check_unedited(RunPaths(Path(config.name_or_path)))
        return arguments

    def _check_unedited(self, run: RunPaths) -> None:
        """Raises if the model is that of a run, which trained with other code under these names."""
        trained = {}
        with suppress(OSError, *UNREADABLE):
            trained = dict(json.loads(run.plan_file.read_bytes())["code"])
        flags = {"--memory": [self.memory], "--rule": [self.rule], "--mixer": self.mixers or ()}
        for name, digest in code_digests({flag: filter(None, x) for flag, x in flags.items()}).items():
            if trained.get(name, digest) != digest:
                raise InputError(
                    f"the code of {name} is not what the run has trained with; undo the edit, or accept "
                    f"it once, by giving the run's code to: {run.resume_command()} --accept-edits"
                )

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Inside the block, a model that lacks its code asks for a flag, and not for a Python argument."""
        try:
            yield
        except CodeError as error:
            raise InputError(f"{error.cause}; {self._remedy(error)}") from None

    def _remedy(self, error: CodeError) -> str:
        if error.part in ("memory", "rule") and (self.memory or self.rule):
            return "name the code that it was trained with"
        if error.part == "mixer":
            return f"name its code with --mixer {error.name}=FILE.py:NAME"
        if error.part == "memory":
            return f"name its code with {self.memory_flag} FILE.py:NAME"
        if error.part == "rule":
            return f"name its code with --rule FILE.py:NAME, or with {self.memory_flag} if it was trained so"
        return error.remedy


NO_CODE = UserCode()


def _load_rule(reference: str) -> Rule:
    rule = load_object(reference)
    if isinstance(rule, type) and issubclass(rule, Rule):
        _check_takes(f"--rule {reference}", rule, "no arguments; name an instance")
        return rule()
    if not isinstance(rule, Rule):
        raise InputError(f"--rule {reference} is no rule; name a subclass of fw.ops.Rule, or an instance")
    return rule


def _load_maker(flag: str, reference: str, example: str, **settings: Any) -> Any:
    make = load_object(reference)
    if isinstance(make, Rule) or (isinstance(make, type) and issubclass(make, Rule)):
        raise InputError(f"{flag} {reference} is a rule; name it with --rule")
    if isinstance(make, nn.Module) or not callable(make):
        raise InputError(
            f"{flag} {reference} is a {type(make).__name__}, but each block makes its own; name {example}"
        )
    wanted = f"(dim, heads{', **settings' if settings else ''}); name {example} that does"
    _check_takes(f"{flag} {reference}", make, wanted, 64, 4, **settings)
    return make


def _check_takes(what: str, function: Any, wanted: str, *arguments: Any, **keywords: Any) -> None:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError as error:
        raise InputError(f"{what} cannot be called ({first_line(error)}), as it must take {wanted}") from None
