"""The one way to declare an option: as a field of a settings dataclass.

    @dataclass(frozen=True, kw_only=True)
    class Settings:
        steps: Size = option(1000, "Optimizer steps.", panel="Training")

The annotation gives the type and the range, which `check_fields` checks. `option` gives the default and what
`--help` says. `cli.options.with_options` derives a command's flags from both. This module imports neither
typer nor torch.
"""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields
from functools import partial
from typing import Annotated, Any, Literal

from fastweights.common.checks import Within
from fastweights.common.errors import InputError

Seed = Annotated[int, Within(0, 2**32 - 1)]
BackendName = Literal["auto", "chunked", "cpu", "reference", "triton"]
DtypeName = Literal["auto", "float32", "bfloat16", "float16"]
# In training this is the activations' type, and the weights stay float32. float16 would need loss scaling.
TrainingDtypeName = Literal["auto", "float32", "bfloat16"]


@dataclass(frozen=True)
class Flag:
    """How a field is given on the command line. One of type `list` or `dict` may be given several times.

    Attributes:
        help: its text in `--help`, under the heading `panel`.
        flag: by default the field's name, as in `--batch-size`. One in capitals, such as `TEXT...`, is a
            positional argument. A bool also gets its `--no-` form, unless its default is False.
        metavar: what `--help` calls its value.
        shown: what `--help` calls its default, where the value itself says too little.
        envvar: a variable that gives it too.
        path: whether `~` is expanded.
        parse: makes the value from the flag's name and the typed text. For a `list` it makes one item, and
            for a `dict` one key with its value.
    """

    help: str
    flag: str | None = None
    panel: str | None = None
    metavar: str | None = None
    shown: str | None = None
    envvar: str | None = None
    path: bool = False
    parse: Callable[[str, str], Any] | None = None


def option(default: Any, help: str, **how: Any) -> Any:
    """A dataclass field with a `Flag`, whose attributes are the keywords. A `default` of `...` is none."""
    metadata = {Flag: Flag(help, **how)}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=MISSING if default is ... else default, metadata=metadata)


def flag_of(settings: Any, name: str) -> str:
    """What the command line calls the field `name` of a dataclass."""
    declared = next(each.metadata.get(Flag) for each in fields(settings) if each.name == name)
    spelled = declared.flag if declared and declared.flag else "--" + name.replace("_", "-")
    return spelled.partition("/")[0].removesuffix("...")


_UNITS = {"": 1, "k": 2**10, "m": 2**20}


def parse_lengths(flag: str, text: str) -> list[int]:
    """Reads "512,4K" as [512, 4096]. K is 1,024 and M is 1,048,576."""
    # A leading zero is refused, so that "4,096" is not read as the two lengths 4 and 96.
    found = [re.fullmatch(r"([1-9][0-9]{0,17})([km]?)", part.strip()) for part in text.lower().split(",")]
    if not all(found):
        raise InputError(f"{flag} is {text!r}; give positive whole numbers, as in 512,4096 or 512,4K")
    return [int(match[1]) * _UNITS[match[2]] for match in found if match]


def parse_change(flag: str, text: str) -> tuple[str, Any]:
    """Reads "NAME=VALUE". The value is JSON if it can be, and otherwise text."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise InputError(f"{flag} {text} has no value; write {flag} NAME=VALUE")
    # Lower case is for True and False, and must not reach the names in a list.
    for spelling in (value, value.lower()):
        with suppress(ValueError):
            return name.replace("-", "_"), json.loads(spelling)
    return name.replace("-", "_"), value


def expand_home(value: Any) -> Any:
    """Expands `~` in a path, or in each of a list. The shell does not, in `--out=~/a` or in a recipe's file.

    A name such as `~draft.txt` stays as it is, if that file exists or no user has the name.
    """
    if isinstance(value, list | tuple):
        return type(value)(map(expand_home, value))
    if value is None or os.path.lexists(value):
        return value
    return type(value)(os.path.expanduser(value))  # noqa: PTH111 (`Path`'s raises for an unknown user)


def select_device(name: str) -> str:
    """Refuses a device that is not here before any work is done, and makes a GPU the current one."""
    if name != "auto":
        from fastweights.common.devices import use_device

        use_device(name)
    return name


DEVICE_HELP = "Where the model runs: cpu, cuda, cuda:1, mps and so on. auto takes a GPU if there is one."
device_option = partial(
    option, "auto", DEVICE_HELP, metavar="NAME", parse=lambda _, name: select_device(name)
)
code_option = partial(option, metavar="FILE.py:NAME", panel="Your own code")
MEMORY_HELP = "What makes the model's memory, such as a partial of NeuralMemory. MODULE:NAME works too."


@dataclass(frozen=True, kw_only=True)
class CodeOptions:
    """The user's own code, as it was typed. `models.user_code.UserCode` loads it."""

    memory: str | None = code_option(None, MEMORY_HELP)
    rule: str | None = code_option(None, "An update rule, or its class, for Titans' memory.")
    mixers: list[str] = code_option(
        [], "A mixer that layer_pattern calls NAME, or OTHER with OTHER= before. May repeat.", flag="--mixer"
    )
