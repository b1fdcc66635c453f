"""`fastweights generate`."""

import math
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fastweights.cli.options import Backend, BaseModel, Device, Dtype, expand_home
from fastweights.common.errors import InputError
from fastweights.training.settings import Compute


def generate(
    arguments: Annotated[
        list[str] | None,
        Argument(
            help="A folder that `train` wrote, unless --memory is given, and the text to go on from.",
            metavar="[DIR] PROMPT",
        ),
    ] = None,
    memory: Annotated[
        Path | None, Option(help="A folder that `read` wrote.", metavar="DIR", callback=expand_home)
    ] = None,
    model: BaseModel = None,
    tokens: Annotated[int, Option(min=1, help="The most tokens to add.")] = 400,
    temperature: Annotated[float, Option(help="Randomness; 0 always takes the likeliest token.")] = 0.8,
    seed: Annotated[int | None, Option(min=0, max=2**32 - 1, help="Makes the text repeatable.")] = None,
    backend: Backend = "auto",
    device: Device = "auto",
    dtype: Dtype = "auto",
) -> None:
    """Stream text from a trained model, or from a pretrained one with its memory."""
    if not 0 <= temperature < math.inf:
        raise InputError(f"--temperature is {temperature}; use 0 or a positive number")
    compute = Compute(backend, device, dtype)
    match arguments or [""]:
        case [prompt] if memory is not None:
            from fastweights.evals.reading import print_from_memory

            print_from_memory(memory, model, prompt, tokens, temperature, seed, compute)
        case [folder, prompt] if memory is None and model is None:
            from fastweights.pretrained.sampling import print_continuation

            print_continuation(Path(expand_home(folder)), prompt, tokens, temperature, seed, compute)
        case _:
            raise InputError(
                "generate takes DIR PROMPT, or PROMPT --memory DIR (which --model goes with); put the prompt "
                "in quotes"
            )
