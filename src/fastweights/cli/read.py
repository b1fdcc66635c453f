"""`fastweights read`: a `Reader` on the user's files."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fastweights.cli.options import Given, Memory, ModelCode, with_options
from fastweights.common.errors import InputError
from fastweights.common.integrity import check_finished, text_digest
from fastweights.common.options import BackendName, DtypeName, device_option, option
from fastweights.common.terminal import escaped
from fastweights.data.documents import TextOptions, Texts, read_text
from fastweights.reader.folder import MemoryFolder, holds_memory, saving
from fastweights.reader.settings import FIXED, ReaderSettings

if TYPE_CHECKING:
    from fastweights.reader import Reader, Reading


@dataclass(frozen=True, kw_only=True)
class BaseOptions:
    """A memory's base model, for each command that opens a reader."""

    model: str | None = option(
        None,
        "The memory's base model: a folder, or a Hugging Face name.",
        metavar="NAME",
        shown="its own; SmolLM2-135M for a new memory",
        path=True,
    )
    device: str = device_option()
    dtype: DtypeName = option("auto", "The weights' type. auto is as saved, but float32 on a CPU.")
    code: ModelCode

    def open_reader(self, memory: Path, backend: BackendName = "auto", **options: Any) -> "Reader":
        """`Reader.open`, with the user's code and a backend too."""
        from fastweights.pretrained.loading import quiet_loading, use_backend
        from fastweights.reader import Reader
        from fastweights.reader.frozen_model import FrozenModel

        def load(folder: MemoryFolder | None) -> FrozenModel:
            with (code := self.code.load()).explained():
                base = FrozenModel.load(folder, self.model, None, self.device, self.dtype, code)
            use_backend(base.model, backend)
            return base

        if self.model is not None:
            check_finished(Path(self.model))
        quiet_loading()
        return Reader._open(memory, load, **options)


@with_options(but=["plain"])
def read(
    files: Annotated[
        list[str],
        Argument(help="Text, Markdown, HTML, PDF, Word or JSON Lines files, or folders.", metavar="FILE..."),
    ],
    memory: Memory,
    base: BaseOptions,
    settings: Given[ReaderSettings],
    text: TextOptions,
    again: Annotated[
        bool, Option("--again", help="Also read the files whose text the memory has already learned.")
    ] = False,
    plot: Annotated[bool, Option(help="Also score without memory, and draw both in DIR/loss.png.")] = True,
    keep: Annotated[
        int | None, Option(min=0, help="Revisions to keep from now on; 0 keeps all.", show_default="8")
    ] = None,
    probe_margin: Annotated[
        float | None,
        Option(
            min=0,
            help="Reject a file that raises the probe's loss by more nats than this; inf rejects none. "
            "A new memory keeps it as its default.",
            show_default="0.5 for slots alone, or else 0.1",
        ),
    ] = None,
    probe: Annotated[
        Path | None,
        Option(
            help="A text to score after each file, to see if the memory harms the model.",
            metavar="FILE",
            rich_help_panel=FIXED,
        ),
    ] = None,
) -> None:
    """Let a pretrained model learn from files as it reads them. An edited file replaces its earlier text."""
    texts = texts_for(memory, text.texts_at(files))
    if probe is not None:
        settings["probe"] = read_text(probe, text.encoding)
    settings.update(keep=math.inf if keep == 0 else keep, probe_margin=probe_margin)
    with base.open_reader(memory, **settings) as reader:
        _read_each(reader, memory, texts, again=again, plot=plot)


def _read_each(reader: "Reader", memory: Path, texts: Texts, *, again: bool, plot: bool) -> None:
    from fastweights.reader import RejectedRead
    from fastweights.reader.changes import file_of, file_sources
    from fastweights.reader.plot import plot_reading

    earlier = reader._folder.log.documents()
    digests = {str(file): text_digest(texts.text(file)) for file in map(Path, texts.paths)}
    names = file_sources(digests, earlier)
    now = {names[file]: digests[file] for file in digests if file_of(file)}  # A pipe's name says nothing.
    edited = {read.source for read in earlier if now.get(read.source or "", read.text_hash) != read.text_hash}
    # Each earlier read lets one file be skipped. So if two files have the same text, a command that is run
    # again after an interruption still reads it twice in all.
    finished = Counter(read.text_hash for read in earlier if not again and read.source not in edited)
    with_memory, without_memory, rejected = [], [], 0
    for file in digests:
        text = texts.text(Path(file))
        if not (replaces := names[file] in edited) and finished[digests[file]]:
            finished[digests[file]] -= 1
            print(f"{escaped(file)}: skipped, as its text is already learned (--again reads it anew)")
            continue
        if not text:
            reader.read("", source=file, replace=replaces, progress=True)
            continue
        # A new version starts with an empty window, so its control must too.
        source = "" if replaces else file
        control = reader.score(text, memory=False, source=source, progress=True) if plot else None
        try:
            reading = reader.read(text, source=file, replace=replaces, progress=True)
        except RejectedRead as error:
            reading, rejected = error.reading, rejected + 1
        note = ", in place of its earlier text" if replaces and reading.accepted else ""
        print(f"{escaped(file)}: {_outcome(reader, reading, control)}{note}", flush=True)
        if control and reading.accepted:
            with_memory.append(reading.losses)
            without_memory.append(control.losses)
    if plot and with_memory:
        with saving(picture := memory / "loss.png") as draft:
            plot_reading(with_memory, without_memory, draft)
        print(f"Plot: {escaped(picture)}")
    if rejected:
        raise InputError(
            f"the guards rejected {rejected} of {len(texts.paths)} files, so they were not learned; check "
            "their text, or if the probe rejected them, raise --probe-margin"
        )


def _outcome(reader: "Reader", reading: "Reading", control: "Reading | None") -> str:
    line = f"{reading.tokens:,} tokens, perplexity {reading.perplexity:.2f}"
    if control:
        line += f" ({control.perplexity:.2f} without memory)"
    if not reading.accepted:
        return f"{line}; {reading.verdict}"
    entry = reader.log()[-1]
    # Only a folder with slots logs a position. Slots take a text's end when the next text starts.
    waits = not entry.change and entry.position is None
    return f"{line}; revision {reader.revision}" + ", which learns it when later text fills the chunk" * waits


def texts_for(memory: Path, texts: Texts) -> Texts:
    """`texts` as `memory` is to read them, checked. A file that it learned unconverted stays so."""

    def is_learned(text: str) -> bool:
        reads = MemoryFolder.open(memory, read_only=True).log.documents() if holds_memory(memory) else []
        return text_digest(text) in {read.text_hash for read in reads}

    return texts.outside(memory).as_learned(is_learned).checked()
