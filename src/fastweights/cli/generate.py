"""`fastweights generate`: text from a model that `train` saved, or from a memory that `read` wrote."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fastweights.cli.options import Backend, BackendName, BaseModel, Device, Dtype, expand_home
from fastweights.cli.read import open_reader, prepare_loading
from fastweights.common.errors import InputError

if TYPE_CHECKING:
    from fastweights.reader import Reader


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
    sampling: dict[str, Any] = dict(max_new_tokens=tokens, temperature=temperature, seed=seed)
    match arguments or [""]:
        case [prompt] if memory is not None:
            _check_prompt(prompt)
            from fastweights.pretrained.sampling import TerminalStreamer

            with _reader_on_backend(memory, model, backend, device, dtype) as reader:
                reader.generate(prompt, streamer=TerminalStreamer(reader.tokenizer), **sampling)
        case [folder, prompt] if memory is None and model is None:
            _check_prompt(prompt)
            from fastweights.pretrained.loading import load_model, load_saved_tokenizer, use_backend
            from fastweights.pretrained.sampling import print_continuation

            path = Path(expand_home(folder))
            trained, tokenizer = load_model(path, device, dtype), load_saved_tokenizer(path)
            use_backend(trained, backend)
            print_continuation(trained, tokenizer, prompt, **sampling)
        case _:
            raise InputError(
                "generate takes DIR PROMPT, or PROMPT --memory DIR (which --model goes with); put the prompt "
                "in quotes"
            )


def _check_prompt(prompt: str) -> None:
    try:
        prompt.encode()
    except UnicodeError:
        raise InputError("the prompt is not UTF-8 text; set the terminal to UTF-8") from None


def _reader_on_backend(
    memory: Path, model: str | None, backend: BackendName, device: str, dtype: str
) -> "Reader":
    """A read-only reader whose base model runs on `backend`."""
    if backend == "auto":
        return open_reader(memory, model, read_only=True, device=device, dtype=dtype)
    from fastweights.pretrained.loading import use_backend
    from fastweights.reader.folder import MemoryFolder
    from fastweights.reader.frozen_model import FrozenModel

    # `Reader.open` takes no backend, so the model is loaded here, just as it would be there.
    prepare_loading(model)
    log = MemoryFolder.open(memory, read_only=True).log
    base = FrozenModel.of_folder(memory, log, model, device=device, dtype=dtype)
    use_backend(base.model, backend)
    return open_reader(memory, base.model, tokenizer=base.tokenizer, read_only=True)
