"""The options of `fastweights eval`. A result stores them under these names. This imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from fastweights.common import options
from fastweights.common.checks import Count, Size, Within
from fastweights.common.errors import InputError
from fastweights.common.options import CodeOptions, Seed, device_option, option, parse_lengths
from fastweights.data.documents import TextOptions
from fastweights.lab.samples.tasks import BABI_TASKS, NEEDLES

_tasks = partial(option, flag="--task", metavar="NAME")
_lengths = partial(
    option,
    help="Tokens in a sample, with commas between.",
    parse=lambda flag, text: sorted(set(parse_lengths(flag, text))),
)


@dataclass(frozen=True, kw_only=True)
class ModelChoice(CodeOptions):
    name: str = option(..., "A model's folder, or its Hugging Face name.", flag="MODEL", path=True)
    base: str | None = option(None, "An adapter's base model, if it has moved.", metavar="NAME", path=True)
    writes: bool = option(True, "Whether the memory writes. --no-writes shows how far it is relied on.")
    window: Annotated[int, Within(128)] | None = option(None, "The most tokens that the model sees at once.")
    backend: options.BackendName = option("auto", "How the memory runs. It does not change the model.")
    device: str = device_option()
    dtype: options.DtypeName = option("auto", "The weights' type. auto is float32 on a CPU, else as saved.")


@dataclass(frozen=True, kw_only=True)
class PerplexitySettings(TextOptions):
    texts: list[str] = option(..., "Text files, JSON Lines files or folders.", flag="TEXT...", path=True)
    max_tokens: Annotated[int, Within(2)] | None = option(None, "Read only so many tokens of each document.")
    short_past: int | None = option(
        None, "Also score each token with at most this many before it. 0 skips that.", shown="512"
    )

    def __post_init__(self) -> None:
        if self.short_past and (self.short_past < 0 or self.short_past % 2):
            raise InputError(f"--short-past is {self.short_past}; give an even number of tokens, or 0")


@dataclass(frozen=True, kw_only=True)
class RecallSettings(TextOptions):
    tasks: list[str] = _tasks(
        ["passkey", "number", "uuid"],
        f"One of {', '.join(NEEDLES)}; or your own, as FILE.py:NAME. May repeat.",
        shown="passkey, number, uuid",
    )
    lengths: Sequence[int] = _lengths((2048, 4096, 8192, 16384))
    samples: Size = option(100, "Samples of each task at each length.")
    haystack: list[str] = option(
        [], "Text to hide the facts in. May repeat.", metavar="PATH", shown="Python's help", path=True
    )
    batch_size: Size | None = option(None, "Samples read at once.", shown="10, or 1 if the cache grows")
    seed: Seed = option(0, "Seeds the samples.")


@dataclass(frozen=True, kw_only=True)
class BabiSettings(RecallSettings):
    tasks: list[str] = _tasks([*BABI_TASKS], "qa1 to qa5. May repeat.", shown="all")
    lengths: Sequence[int] = _lengths((4096, 16384, 65536))
    babi: str | None = option(None, "The folder of the bAbI data set. Required.", metavar="DIR", path=True)


@dataclass(frozen=True, kw_only=True)
class SurpriseSettings(TextOptions):
    text: str = option(..., "A file. Its first document is read.", flag="TEXT", path=True)
    max_tokens: Annotated[int, Within(2, 2**18)] = option(8192, "Read only this many tokens.")
    layer: Count | None = option(None, "Which layer's memory to show, counting from 0.", shown="the last")
