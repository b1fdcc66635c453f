"""A `Reader` on users' files, for the commands."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from fastweights.common.errors import InputError
from fastweights.evals.settings import Texts
from fastweights.pretrained.sampling import Printer, check_prompt
from fastweights.pretrained.saved import check_finished, load_named, quiet_loading
from fastweights.reader import Reader, Reading
from fastweights.reader.base import stored_name
from fastweights.reader.folder import MemoryFolder
from fastweights.training.backend import use_backend
from fastweights.training.settings import Compute


def print_from_memory(
    memory: Path,
    model: str | None,
    prompt: str,
    tokens: int,
    temperature: float,
    seed: int | None,
    compute: Compute,
) -> None:
    """Prints `prompt`, then up to `tokens` more as they are made."""
    check_prompt(prompt)
    if compute.backend == "auto":
        reader = _open(memory, model, read_only=True, device=compute.device, dtype=compute.dtype)
    else:
        loaded, tokenizer = load_named(model or _own_model(memory), compute.device, compute.dtype)
        use_backend(loaded, compute.backend)
        reader = _open(memory, loaded, tokenizer=tokenizer, read_only=True)
    with reader:
        streamer = Printer(reader.tokenizer, skip_special_tokens=True)
        reader.generate(prompt, max_new_tokens=tokens, temperature=temperature, seed=seed, streamer=streamer)


def _own_model(memory: Path) -> str:
    with closing(MemoryFolder.open(memory, read_only=True)) as folder:
        return stored_name(folder.log.header["model"], memory)


def _open(memory: Path, model: str | PreTrainedModel | None, **options: Any) -> Reader:
    if isinstance(model, str):
        check_finished(Path(model))
    quiet_loading()
    try:
        return Reader.open(memory, model, **options)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{error}; see --help") from None


def _text(file: Path, texts: Texts) -> str:
    """The documents of a JSON Lines file have a blank line between them."""
    return "\n\n".join(map("".join, replace(texts, paths=[str(file)]).documents()))


def _outcome(reader: Reader, reading: Reading, control: Reading | None) -> str:
    line = f"{reading.tokens:,} tokens, perplexity {reading.perplexity:.2f}"
    if control:
        line += f" ({control.perplexity:.2f} without memory)"
    if not reading.accepted:
        return f"{line}; {reading.verdict}"
    waits = "" if reader.log()[-1].change else ", which learns it once more text fills the chunk"
    return f"{line}; revision {reader.revision}{waits}"
