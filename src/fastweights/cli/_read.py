"""`fastweights read`."""

import math
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fastweights.cli._options import BaseModel, Encoding, Glob, Memory, TextKey, parse_lengths
from fastweights.evals._settings import Texts

_FIXED = "Fixed when the memory is made"


def read(
    files: Annotated[list[str], Argument(help="Text files, JSON Lines files or folders.", metavar="FILE...")],
    memory: Memory,
    model: BaseModel = None,
    plot: Annotated[bool, Option(help="Also score without memory, and draw both in DIR/loss.png.")] = True,
    keep: Annotated[
        int | None, Option(min=0, help="Revisions to keep from now on; 0 keeps all.", show_default="8")
    ] = None,
    probe_margin: Annotated[
        float | None,
        Option(
            min=0,
            help="Nats a token that the probe may worsen by; inf is any. A new memory keeps it.",
            show_default="0.1",
        ),
    ] = None,
    window: Annotated[
        int | None,
        Option(
            min=4, help="The most tokens that attention sees.", show_default="512", rich_help_panel=_FIXED
        ),
    ] = None,
    periods: Annotated[
        str | None,
        Option(help="Each level's tokens between steps.", show_default="256", rich_help_panel=_FIXED),
    ] = None,
    rate: Annotated[
        float | None,
        Option(min=0, help="A step's norm over the weight's.", show_default="0.0016", rich_help_panel=_FIXED),
    ] = None,
    probe: Annotated[
        Path | None, Option(help="The text that the guard scores.", metavar="FILE", rich_help_panel=_FIXED)
    ] = None,
    glob: Glob = Texts.glob,
    encoding: Encoding = Texts.encoding,
    text_key: TextKey = Texts.text_key,
) -> None:
    """Let a pretrained model learn from files as it reads them. Each file becomes one revision."""
    texts = Texts(files, glob, encoding, text_key).outside(memory).checked()
    from fastweights.evals._reading import read_files
    from fastweights.training._documents import read_text

    options = dict(
        window=window,
        periods=None if periods is None else parse_lengths("--periods", periods),
        rate=rate,
        probe=None if probe is None else read_text(probe, encoding),
        probe_margin=probe_margin,
        keep=math.inf if keep == 0 else keep,
    )
    read_files(texts, memory, model, plot, options)
