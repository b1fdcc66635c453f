"""`fastweights convert`: a pretrained model gets a sliding window, and memories for what lies beyond it."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fastweights.cli.options import Device, Encoding, Glob, Out, Plain, TextKey, expand_home
from fastweights.common.errors import InputError
from fastweights.common.options import TrainingDtypeName
from fastweights.common.terminal import shell_path
from fastweights.data.documents import Texts


def convert(
    base: Annotated[
        str, Argument(help="A model's folder or Hugging Face name.", metavar="BASE", callback=expand_home)
    ],
    texts: Annotated[
        list[str], Argument(help="Files and folders of long texts.", metavar="TEXTS...", callback=expand_home)
    ],
    out: Out,
    held_out: Annotated[
        list[str] | None,
        Option(
            help="Texts for the closing table. May repeat.",
            metavar="PATH",
            show_default="a few of TEXTS",
            callback=expand_home,
        ),
    ] = None,
    window: Annotated[int, Option(min=2, help="The tokens that attention still sees.")] = 256,
    length: Annotated[
        int | None,
        Option(min=1, help="The most tokens in a sample.", show_default="4096, or the model's limit"),
    ] = None,
    tokens: Annotated[int, Option(min=1, help="How much of the texts to use.")] = 131_072,
    steps: Annotated[int, Option(min=1, help="For each block, of one sample each.")] = 100,
    joint_steps: Annotated[int, Option(min=0, help="For a last stage, on the base's predictions.")] = 32,
    rule: Annotated[
        str, Option(help="delta, minibatch, or a memory of the family, such as lact.", metavar="NAME")
    ] = "delta",
    keep_pairs: Annotated[
        bool, Option("--keep-pairs/--neural-only", help="Let the heads that copy keep some keys and values.")
    ] = True,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Draws the samples and the first weights.")] = 0,
    device: Device = "auto",
    dtype: Annotated[
        TrainingDtypeName, Option(help="The base's type. auto is bfloat16 where that is fast.")
    ] = "auto",
    glob: Glob = "*",
    encoding: Encoding = "utf-8",
    text_key: TextKey = "text",
    plain: Plain = False,
) -> None:
    """Turn a pretrained model into a Titans model. The same command goes on if it was stopped."""
    given = Texts(texts, glob, encoding, text_key, plain)
    unseen = list(map("".join, given.only(held_out or []).documents()))
    # The held-out texts, and the files of a stopped conversion, may lie in a folder of TEXTS.
    files = [file for file in given.files if out.resolve() not in file.resolve().parents]
    seen = [text for text in map("".join, given.only(files).documents()) if text not in unseen]
    if unseen and not seen:
        raise InputError("every text is held out; give --held-out other texts than TEXTS, or leave it out")

    from fastweights.pretrained import conversion
    from fastweights.pretrained.loading import quiet_loading

    quiet_loading()
    report = conversion.convert(
        base,
        seen,
        out,
        held_out=unseen,
        window=window,
        length=length,
        tokens=tokens,
        steps=steps,
        joint_steps=joint_steps,
        rule=rule,
        keep_pairs=keep_pairs,
        seed=seed,
        device=device,
        dtype=dtype,
    )
    if report is not None:
        print(report)
        print(f"\nTry it: fastweights generate {shell_path(Path(out))} 'Once upon a time'")
