"""Options that several commands share, as annotations for Typer, and the functions that read them."""

import os
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from fastweights.common.errors import InputError

if TYPE_CHECKING:
    from fastweights.models.user_code import UserCode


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


Out = Annotated[Path, Option(help="The folder for the results.", metavar="DIR", callback=expand_home)]
Encoding = Annotated[str, Option(help="The text's encoding.")]
TextKey = Annotated[str, Option(help="The key of the text in JSON Lines.")]
PLAIN_HELP = "Convert no file, so that HTML keeps its markup."
Plain = Annotated[bool, Option("--plain", help=PLAIN_HELP)]
Glob = Annotated[str, Option(help="Which files to take from folders. ** is any depth.")]
Writes = Annotated[bool, Option(help="Whether the memory writes. --no-writes is the control.")]
Memory = Annotated[Path, Option(help="The memory's folder.", metavar="DIR", callback=expand_home)]
BaseModel = Annotated[
    str | None,
    Option(
        help="The memory's base model: a folder, or a Hugging Face name.",
        metavar="NAME",
        show_default="its own; SmolLM2-135M for a new memory",
        callback=expand_home,
    ),
]
# Spelled out, as importing the library's own list would import torch.
BackendName = Literal["auto", "chunked", "cpu", "reference", "triton"]
Backend = Annotated[BackendName, Option(help="How the memory runs. It does not change the model.")]
Device = Annotated[
    str,
    Option(
        help="Where the model runs: cpu, cuda, cuda:1, mps and so on. auto takes a GPU if there is one.",
        metavar="NAME",
        callback=select_device,
    ),
]
DtypeName = Literal["auto", "float32", "bfloat16", "float16"]
Dtype = Annotated[
    DtypeName, Option(help="The weights' type. auto is float32 on a CPU, and as they were saved on a GPU.")
]
# In training this is the activations' type, and the weights stay float32. float16 would need loss scaling.
TrainingDtypeName = Literal["auto", "float32", "bfloat16"]

# The user's own code. `models.user_code.UserCode` takes these three as they were typed, and loads them.
_code = partial(Option, metavar="FILE.py:NAME", rich_help_panel="Your own code")
_MEMORY_HELP = "What makes the model's memory, such as a partial of NeuralMemory. MODULE:NAME works too."
MemoryCode = Annotated[str | None, _code("--memory", help=_MEMORY_HELP)]
# For the commands whose --memory is a reader's folder.
ModelMemoryCode = Annotated[str | None, _code("--model-memory", help=_MEMORY_HELP)]
RuleCode = Annotated[str | None, _code("--rule", help="An update rule, or its class, for Titans' memory.")]
MixerCode = Annotated[
    list[str] | None,
    _code("--mixer", help="A mixer that layer_pattern calls NAME, or OTHER with OTHER= before. May repeat."),
]


def user_code(
    memory: str | None, rule: str | None, mixers: list[str] | None, memory_flag: str = "--memory"
) -> "UserCode":
    """Those options as one value. This imports torch."""
    from fastweights.models.user_code import UserCode

    return UserCode(memory, rule, mixers, memory_flag)


_UNITS = {"": 1, "k": 2**10, "m": 2**20}


def parse_lengths(option: str, text: str) -> list[int]:
    """Reads "512,4K" as [512, 4096]. K is 1,024 and M is 1,048,576. `option` is named in an error."""
    # A leading zero is refused, so that "4,096" is not read as the two lengths 4 and 96.
    found = [re.fullmatch(r"([1-9][0-9]{0,17})([km]?)", part.strip()) for part in text.lower().split(",")]
    if not all(found):
        raise InputError(f"{option} is {text!r}; give positive whole numbers, as in 512,4096 or 512,4K")
    return [int(match[1]) * _UNITS[match[2]] for match in found if match]
