"""`fastweights read`: a `Reader` on the user's files."""

import math
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from fastweights.cli.options import (
    BaseModel,
    Device,
    Dtype,
    Encoding,
    Glob,
    Memory,
    MixerCode,
    ModelMemoryCode,
    RuleCode,
    TextKey,
    user_code,
)
from fastweights.common.errors import InputError
from fastweights.common.options import BackendName, parse_lengths
from fastweights.common.terminal import escaped
from fastweights.data.documents import Texts

if TYPE_CHECKING:
    from fastweights.models.user_code import UserCode
    from fastweights.reader import Reader, Reading

_FIXED = "Fixed when the memory is made"


def read(
    files: Annotated[
        list[str],
        Argument(help="Text, Markdown, HTML, PDF, Word or JSON Lines files, or folders.", metavar="FILE..."),
    ],
    memory: Memory,
    model: BaseModel = None,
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
            show_default="0.1",
        ),
    ] = None,
    kind: Annotated[
        Literal["slots", "mlps", "both"] | None,
        Option(
            help="The memory: slots, MLPs that learn, or both.",
            show_default="slots, or both if a setting of the MLPs is given",
            rich_help_panel=_FIXED,
        ),
    ] = None,
    slots: Annotated[
        int | None,
        Option(min=1, help="How many tokens the slots hold.", show_default="65536", rich_help_panel=_FIXED),
    ] = None,
    passages: Annotated[
        bool | None,
        Option(
            "--passages/--no-passages",
            help="Keep a copy of each text, for `ask` and `chat` to quote from.",
            show_default="passages",
            rich_help_panel=_FIXED,
        ),
    ] = None,
    window: Annotated[
        int | None,
        Option(
            min=4,
            help="The most tokens that attention sees.",
            show_default="512, or a converted model's own",
            rich_help_panel=_FIXED,
        ),
    ] = None,
    periods: Annotated[
        str | None,
        Option(
            help="Tokens between the MLPs' steps, for each level.", show_default="256", rich_help_panel=_FIXED
        ),
    ] = None,
    rate: Annotated[
        float | None,
        Option(
            min=0,
            help="The norm of an MLP's step divided by its weight's.",
            show_default="0.0016",
            rich_help_panel=_FIXED,
        ),
    ] = None,
    probe: Annotated[
        Path | None,
        Option(
            help="A text to score after each file, to see if the memory harms the model.",
            metavar="FILE",
            rich_help_panel=_FIXED,
        ),
    ] = None,
    glob: Glob = Texts.glob,
    encoding: Encoding = Texts.encoding,
    text_key: TextKey = Texts.text_key,
    device: Device = "auto",
    dtype: Dtype = "auto",
    model_memory: ModelMemoryCode = None,
    rule: RuleCode = None,
    mixers: MixerCode = None,
) -> None:
    """Let a pretrained model learn from files as it reads them. An edited file replaces its earlier text."""
    texts = texts_for(memory, Texts(files, glob, encoding, text_key))
    from fastweights.data.documents import read_text

    options: dict[str, Any] = dict(
        kind=kind,
        slots=slots,
        passages=passages,
        window=window,
        periods=None if periods is None else parse_lengths("--periods", periods),
        rate=rate,
        probe=None if probe is None else read_text(probe, encoding),
        probe_margin=probe_margin,
        keep=math.inf if keep == 0 else keep,
    )
    code = model_code(model_memory, rule, mixers)
    with open_reader(memory, model, code, device, dtype, **options) as reader:
        _read_each(reader, memory, texts, again=again, plot=plot)


def _read_each(reader: "Reader", memory: Path, texts: Texts, *, again: bool, plot: bool) -> None:
    import torch

    from fastweights.common.integrity import text_digest
    from fastweights.reader import RejectedRead
    from fastweights.reader.drafts import file_of, file_sources
    from fastweights.reader.folder import MemoryFolder, saving
    from fastweights.reader.plot import plot_reading

    earlier = MemoryFolder.open(memory, read_only=True).documents()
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
        # A new version does not go on from the old one, as a text of the same source would.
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
            plot_reading(with_memory, torch.cat(without_memory), draft)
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
    waits = (
        ""
        if entry.change or entry.position is not None
        else ", which learns it once more text fills the chunk"
    )
    return f"{line}; revision {reader.revision}{waits}"


# `generate` and `revisions` use the rest too.


def model_code(memory: str | None, rule: str | None, mixers: list[str] | None) -> "UserCode":
    """The base model's code. Its memory has another flag here, as `--memory` is the reader's folder."""
    return user_code(memory, rule, mixers, "--model-memory")


def open_reader(
    memory: Path,
    model: str | None,
    code: "UserCode",
    device: str,
    dtype: str,
    *,
    backend: BackendName = "auto",
    read_only: bool = False,
    **options: Any,
) -> "Reader":
    """`Reader.open` for a command, where a bad setting is one line and no traceback."""
    from fastweights.common.integrity import check_finished
    from fastweights.pretrained.loading import quiet_loading, use_backend
    from fastweights.reader.folder import MemoryFolder, holds_memory
    from fastweights.reader.frozen_model import FrozenModel
    from fastweights.reader.reader import DEFAULT_MODEL, Reader

    if model is not None:
        check_finished(Path(model))
    quiet_loading()
    try:
        with code.explained():
            if not code and backend == "auto":
                return Reader.open(memory, model, device=device, dtype=dtype, read_only=read_only, **options)
            # `Reader.open` takes neither, so the model is loaded here, just as it would be there.
            if read_only or holds_memory(memory):
                log = MemoryFolder.open(memory, read_only=True).log
                base = FrozenModel.of_folder(memory, log, model, None, device, dtype, code)
            else:
                base = FrozenModel.load(model or DEFAULT_MODEL, None, device, dtype, code=code)
        use_backend(base.model, backend)
        return Reader.open(memory, base.model, tokenizer=base.tokenizer, read_only=read_only, **options)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{error}; see --help") from None


def texts_for(memory: Path, texts: Texts) -> Texts:
    """`texts` as `memory` is to read them, checked. A file that it learned unconverted stays so."""

    def is_learned(text: str) -> bool:
        from fastweights.common.integrity import text_digest
        from fastweights.reader.folder import MemoryFolder, holds_memory

        reads = MemoryFolder.open(memory, read_only=True).documents() if holds_memory(memory) else []
        return text_digest(text) in {read.text_hash for read in reads}

    return texts.outside(memory).as_learned(is_learned).checked()
