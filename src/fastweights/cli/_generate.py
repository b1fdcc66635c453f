"""`fastweights generate`."""

import math
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fastweights._errors import InputError


def generate(
    folder: Annotated[Path, Argument(help="A folder that `train` wrote.", metavar="DIR")],
    prompt: Annotated[str, Argument(help="The text to go on from. It may be empty.", metavar="PROMPT")],
    tokens: Annotated[int, Option(min=1, help="The most tokens to add.")] = 400,
    temperature: Annotated[float, Option(help="Randomness; 0 always takes the likeliest token.")] = 0.8,
    seed: Annotated[int | None, Option(min=0, max=2**32 - 1, help="Makes the text repeatable.")] = None,
) -> None:
    """Stream text from a trained model."""
    if not 0 <= temperature < math.inf:
        raise InputError(f"--temperature is {temperature}; use 0 or a positive number")
    from fastweights.training._sampling import print_continuation

    print_continuation(folder, prompt, tokens, temperature, seed)
