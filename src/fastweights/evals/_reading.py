"""A `Reader` on users' files, for the commands."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import TextStreamer

from fastweights._errors import InputError
from fastweights._terminal import printable
from fastweights.evals._reading_plot import plot_reading
from fastweights.evals._settings import Texts
from fastweights.reader import Reader, Reading
from fastweights.training._sampling import check_prompt
from fastweights.training._saved import check_finished, quiet_loading


def read_files(texts: Texts, memory: Path, model: str | None, plot: bool, options: dict[str, Any]) -> None:
    files = list(map(Path, texts.paths))
    readings: list[Reading] = []
    controls: list[Reading] = []
    with _open(memory, model, **options) as reader:
        for file in files:
            if not (text := _text(file, texts)):
                continue
            if plot:
                controls.append(reader.score(text, memory=False, progress=True))
            readings.append(reading := reader.read(text, source=str(file), progress=True))
            without = f" ({controls[-1].perplexity:.2f} without memory)" if plot else ""
            print(
                f"{printable(str(file))}: {reading.tokens:,} tokens, perplexity {reading.perplexity:.2f}"
                f"{without}; {f'revision {reader.revision}' if reading.accepted else reading.verdict}",
                flush=True,
            )
    if controls:
        # A read that met a value which is not finite has fewer losses than its control.
        without_memory = [c.losses[: r.tokens] for r, c in zip(readings, controls, strict=True)]
        plot_reading([r.losses for r in readings], torch.cat(without_memory), memory / "loss.png")
        print(f"Plot: {memory / 'loss.png'}")
    if rejected := sum(not reading.accepted for reading in readings):
        raise InputError(
            f"the guards rejected {rejected} of {len(files)} files, so they were not learned; check "
            "the text, or raise --probe-margin"
        )


def verify_files(texts: Texts, memory: Path, model: str | None) -> None:
    given = [_text(file, texts) for file in map(Path, texts.paths)]
    with _open(memory, model, read_only=True) as reader:
        count = reader.verify(given, progress=True)
        print(f"Revision {reader.revision} equals a replay, bit for bit. Texts replayed: {count}.")


def print_from_memory(
    memory: Path, model: str | None, prompt: str, tokens: int, temperature: float, seed: int | None
) -> None:
    """Prints `prompt`, then up to `tokens` more as they are made."""
    check_prompt(prompt)
    with _open(memory, model, read_only=True) as reader:
        streamer = TextStreamer(reader.tokenizer, skip_special_tokens=True)
        reader.generate(prompt, max_new_tokens=tokens, temperature=temperature, seed=seed, streamer=streamer)


def _open(memory: Path, model: str | None, **options: Any) -> Reader:
    if model is not None:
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
