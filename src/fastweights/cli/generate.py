"""`fastweights generate`: text from a model that `train` saved, or from a memory that `read` wrote."""

import math
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fastweights.cli.options import (
    Backend,
    BaseModel,
    Device,
    Dtype,
    MixerCode,
    ModelMemoryCode,
    RuleCode,
    Writes,
    expand_home,
    user_code,
)
from fastweights.cli.read import model_code, open_reader
from fastweights.common.errors import InputError


def generate(
    arguments: Annotated[
        list[str] | None,
        Argument(
            help="A folder that `train` wrote, unless --memory is a folder, and the text to go on from.",
            metavar="[DIR] PROMPT",
        ),
    ] = None,
    memory: Annotated[
        str | None,
        Option(
            help="A folder that `read` wrote. After DIR, it is the model's memory, as in --model-memory.",
            metavar="DIR | FILE.py:NAME",
            callback=expand_home,
        ),
    ] = None,
    model: BaseModel = None,
    tokens: Annotated[int, Option(min=1, help="The most tokens to add.")] = 400,
    temperature: Annotated[float, Option(help="Randomness; 0 always takes the likeliest token.")] = 0.8,
    seed: Annotated[int | None, Option(min=0, max=2**32 - 1, help="Makes the text repeatable.")] = None,
    writes: Writes = True,
    backend: Backend = "auto",
    device: Device = "auto",
    dtype: Dtype = "auto",
    model_memory: ModelMemoryCode = None,
    rule: RuleCode = None,
    mixers: MixerCode = None,
) -> None:
    """Stream text from a trained model, or from a pretrained one with its memory."""
    if not 0 <= temperature < math.inf:
        raise InputError(f"--temperature is {temperature}; use 0 or a positive number")
    sampling: dict[str, Any] = dict(max_new_tokens=tokens, temperature=temperature, seed=seed)
    match arguments or [""]:
        case [prompt] if memory is not None and not _names_code(memory):
            _check_prompt(prompt)
            if not writes:
                raise InputError("a reader learns nothing while it generates; leave out --no-writes")
            from fastweights.lab.evals.model import planned_reading
            from fastweights.pretrained.sampling import TerminalStreamer

            code = model_code(model_memory, rule, mixers)
            reader = open_reader(Path(memory), model, code, device, dtype, backend=backend, read_only=True)
            with reader, planned_reading(reader._model.base.model, len(prompt), tokens):
                reader.generate(prompt, streamer=TerminalStreamer(reader.tokenizer), **sampling)
        case [folder, prompt] if memory is None or _names_code(memory):
            _check_prompt(prompt)
            if memory is not None and model_memory is not None:
                raise InputError("--memory and --model-memory both name the model's memory; give one")
            from fastweights.lab.evals.model import planned_reading
            from fastweights.pretrained.adapter import AdaptedModel, holds_adapter, holds_whole
            from fastweights.pretrained.anatomy import position_limit
            from fastweights.pretrained.loading import (
                load_model,
                load_named,
                load_saved_tokenizer,
                stop_writes,
                use_backend,
            )
            from fastweights.pretrained.sampling import print_continuation

            path = Path(expand_home(folder))
            code = (
                user_code(memory, rule, mixers)
                if model_memory is None
                else model_code(model_memory, rule, mixers)
            )
            trained: Any
            if holds_adapter(path):
                trained, tokenizer = AdaptedModel.load(path, model, device, dtype, code, flag="--model")
                window = trained.position_limit
            elif model is not None:
                raise InputError(
                    f"{path} is not an adapter's folder; leave out --model, or give it with --memory DIR"
                )
            elif holds_whole(path):
                trained, tokenizer = load_named(str(path), device, dtype, code)
                window = position_limit(trained)
            else:
                trained, tokenizer, window = (
                    load_model(path, device, dtype, code),
                    load_saved_tokenizer(path),
                    None,
                )
            use_backend(trained, backend)
            if not writes:
                stop_writes(trained, folder)
            with planned_reading(trained, len(prompt), tokens):
                print_continuation(trained, tokenizer, prompt, window=window, **sampling)
        case _:
            raise InputError("generate takes DIR PROMPT, or PROMPT --memory DIR; put the prompt in quotes")


def _names_code(memory: str) -> bool:
    return ":" in Path(memory).name and not Path(memory).is_dir()


def _check_prompt(prompt: str) -> None:
    try:
        prompt.encode()
    except UnicodeError:
        raise InputError("the prompt is not UTF-8 text; set the terminal to UTF-8") from None
