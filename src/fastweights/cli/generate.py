"""`fastweights generate`: text from a model that `train` saved, or from a memory that `read` wrote."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fastweights.cli.options import Backend, Writes, expand_home, with_options
from fastweights.cli.read import BaseOptions
from fastweights.common.checks import Amount, Size
from fastweights.common.errors import InputError
from fastweights.common.options import BackendName, Seed, option

_ARGUMENTS = "A folder from `train` or `convert`, unless there is --memory, and the text to go on from."
_MEMORY = Option(help="A folder that `read` wrote.", metavar="DIR", callback=expand_home)


@dataclass(frozen=True, kw_only=True)
class _Sampling:
    max_new_tokens: Size = option(400, "The most tokens to add.", flag="--tokens")
    temperature: Amount = option(0.8, "Randomness; 0 always takes the likeliest token.")
    seed: Seed | None = option(None, "Makes the text repeatable.")


@with_options()
def generate(
    base: BaseOptions,
    sampling: _Sampling,
    arguments: Annotated[list[str] | None, Argument(help=_ARGUMENTS, metavar="[DIR] PROMPT")] = None,
    memory: Annotated[Path | None, _MEMORY] = None,
    writes: Writes = True,
    backend: Backend = "auto",
) -> None:
    """Stream text from a trained model, or from a pretrained one with its memory."""
    *folders, prompt = arguments or [""]
    if len(folders) + (memory is not None) != 1:
        raise InputError(
            "generate takes DIR PROMPT, or PROMPT --memory DIR; put the prompt in quotes, and name the code "
            "of a model's memory with --model-memory"
        )
    try:
        prompt.encode()
    except UnicodeError:
        raise InputError("the prompt is not UTF-8 text; set the terminal to UTF-8") from None
    if memory is None:
        _from_model(Path(expand_home(folders[0])), prompt, base, sampling, backend, writes)
        return
    if not writes:
        raise InputError("a reader learns nothing while it generates; leave out --no-writes")
    from fastweights.pretrained.context import planned_reading
    from fastweights.pretrained.sampling import TerminalStreamer

    reader = base.open_reader(memory, backend, read_only=True)
    with reader, planned_reading(reader._base.model, len(prompt), sampling.max_new_tokens):
        reader.generate(prompt, streamer=TerminalStreamer(reader.tokenizer), **asdict(sampling))


def _from_model(
    folder: Path, prompt: str, base: BaseOptions, sampling: _Sampling, backend: BackendName, writes: bool
) -> None:
    from fastweights.pretrained import loading
    from fastweights.pretrained.adapter.file import holds_adapter, holds_whole
    from fastweights.pretrained.adapter.model import AdaptedModel
    from fastweights.pretrained.anatomy import position_limit
    from fastweights.pretrained.context import planned_reading
    from fastweights.pretrained.sampling import print_continuation

    model: Any
    how = base.device, base.dtype, base.code.load()
    if holds_adapter(folder):
        model, tokenizer = AdaptedModel.load(folder, base.model, *how, flag="--model")
        window = model.position_limit
    elif base.model is not None:
        raise InputError(f"{folder} is not an adapter's folder; leave out --model, or give --memory DIR")
    elif holds_whole(folder):
        model, tokenizer = loading.load_named(str(folder), *how)
        window = position_limit(model)
    else:
        model, window = loading.load_model(folder, *how), None
        tokenizer = loading.load_saved_tokenizer(folder)
    loading.use_backend(model, backend)
    if not writes:
        loading.stop_writes(model, str(folder))
    with planned_reading(model, len(prompt), sampling.max_new_tokens):
        print_continuation(model, tokenizer, prompt, window=window, **asdict(sampling))
