"""`fastweights convert`: a pretrained model gets a sliding window, and memories for what lies beyond it."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from fastweights.cli.options import Device, Out, expand_home, with_options
from fastweights.common.errors import InputError
from fastweights.common.terminal import shell_path
from fastweights.data.documents import TextOptions
from fastweights.pretrained.conversion.settings import ConversionSettings


@with_options()
def convert(
    base: Annotated[
        str, Argument(help="A model's folder or Hugging Face name.", metavar="BASE", callback=expand_home)
    ],
    texts: Annotated[
        list[str], Argument(help="Files and folders of long texts.", metavar="TEXTS...", callback=expand_home)
    ],
    out: Out,
    settings: ConversionSettings,
    reading: TextOptions,
    held_out: Annotated[
        list[str] | None,
        Option(
            help="Texts for the closing table. May repeat.",
            metavar="PATH",
            show_default="a few of TEXTS",
            callback=expand_home,
        ),
    ] = None,
    device: Device = "auto",
) -> None:
    """Turn a pretrained model into a Titans model. The same command goes on if it was stopped."""
    given = reading.texts_at(texts)
    unseen = list(map("".join, given.only(held_out or []).documents()))
    # The held-out texts, and the files of a stopped conversion, may lie in a folder of TEXTS.
    files = [file for file in given.files if out.resolve() not in file.resolve().parents]
    seen = [text for text in map("".join, given.only(files).documents()) if text not in unseen]
    if unseen and not seen:
        raise InputError("every text is held out; give --held-out other texts than TEXTS, or leave it out")

    from fastweights.pretrained.conversion import run
    from fastweights.pretrained.loading import quiet_loading

    quiet_loading()
    if report := run.convert(base, seen, out, held_out=unseen, device=device, **asdict(settings)):
        print(report)
        print(f"\nTry it: fastweights generate {shell_path(out)} 'Once upon a time'")
