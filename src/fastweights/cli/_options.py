"""Options that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from fastweights._errors import InputError

Encoding = Annotated[str, Option(help="The text's encoding.")]
TextKey = Annotated[str, Option(help="The key of the text in JSON Lines.")]
Glob = Annotated[str, Option(help="Which files to take from folders.")]
Memory = Annotated[Path, Option(help="The memory's folder.", metavar="DIR")]
BaseModel = Annotated[
    str | None,
    Option(
        help="The memory's base model: a folder, or a Hugging Face name.",
        metavar="NAME",
        show_default="its own; SmolLM2-135M for a new memory",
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
    ),
]
DtypeName = Literal["auto", "float32", "bfloat16", "float16"]
Dtype = Annotated[
    DtypeName, Option(help="The weights' type. auto is float32 on a CPU, and as they were saved on a GPU.")
]

_UNITS = {"": 1, "k": 2**10, "m": 2**20}


def parse_lengths(option: str, text: str) -> list[int]:
    """Numbers with commas between. K is 1,024 and M is 1,048,576."""
    # A leading zero is most often a thousands separator, as in 4,096.
    found = [re.fullmatch(r"([1-9][0-9]{0,17})([km]?)", part.strip()) for part in text.lower().split(",")]
    if not all(found):
        raise InputError(f"{option} is {text!r}; give positive whole numbers, as in 512,4096 or 512,4K")
    return [int(match[1]) * _UNITS[match[2]] for match in found if match]
