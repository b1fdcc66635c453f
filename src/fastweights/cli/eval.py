"""`fastweights eval`, with one subcommand for each evaluation in `fastweights.lab.evals`.

Each checks its options and reads its texts before it imports torch, so that a mistake is reported at once.
"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fastweights.cli.options import (
    Backend,
    Device,
    Dtype,
    Encoding,
    Glob,
    MemoryCode,
    MixerCode,
    Out,
    Plain,
    RuleCode,
    TextKey,
    Writes,
    expand_home,
    user_code,
)
from fastweights.common.checks import check
from fastweights.common.errors import InputError
from fastweights.common.options import parse_lengths
from fastweights.data.documents import Texts
from fastweights.lab.samples.tasks import BABI_TASKS, NEEDLES, needle_task

eval_app = typer.Typer(
    help="Measure one of our models, an adapter, any causal model from transformers, or an agent's memory."
)

_OUT = Path("runs/eval")
Model = Annotated[
    str, Argument(help="A model's folder, or its Hugging Face name.", metavar="MODEL", callback=expand_home)
]
Base = Annotated[
    str | None,
    Option(
        help="An adapter's base model, if it has moved.",
        metavar="NAME",
        show_default="its own",
        callback=expand_home,
    ),
]
Window = Annotated[
    int | None, Option(min=128, help="The most tokens that the model sees.", show_default="its own limit")
]
Haystack = Annotated[
    list[str] | None,
    Option(
        help="A file or folder of text to hide the facts in. May repeat.",
        metavar="PATH",
        show_default="Python's help",
        callback=expand_home,
    ),
]
Lengths = Annotated[str, Option(help="Tokens in a sample, with commas between.")]
Samples = Annotated[int, Option(min=1, help="Samples of each task at each length.")]
BatchSize = Annotated[
    int | None, Option(min=1, help="Samples read at once.", show_default="10, or 1 if the cache grows")
]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Seeds the samples.")]


@eval_app.command()
def perplexity(
    model: Model,
    texts: Annotated[
        list[str],
        Argument(help="Text files, JSON Lines files or folders.", metavar="TEXT...", callback=expand_home),
    ],
    out: Out = _OUT,
    max_tokens: Annotated[
        int | None, Option(min=2, help="Read only this many tokens of each document.")
    ] = None,
    short_past: Annotated[
        int | None,
        Option(
            help="Also score each token with at most this many before it. 0 skips that.",
            show_default="512",
        ),
    ] = None,
    writes: Writes = True,
    window: Window = None,
    glob: Glob = Texts.glob,
    encoding: Encoding = Texts.encoding,
    text_key: TextKey = Texts.text_key,
    plain: Plain = False,
    base: Base = None,
    backend: Backend = "auto",
    device: Device = "auto",
    dtype: Dtype = "auto",
    memory: MemoryCode = None,
    rule: RuleCode = None,
    mixers: MixerCode = None,
) -> None:
    """Read each document as one stream, and report the loss overall and by position."""
    if short_past is not None and (short_past < 0 or short_past % 2):
        raise InputError(f"--short-past is {short_past}; give an even number of tokens, or 0")
    source = Texts(texts, glob, encoding, text_key, plain).checked()
    from fastweights.lab.evals.model import ModelChoice
    from fastweights.lab.evals.perplexity import run_perplexity

    code = user_code(memory, rule, mixers)
    choice = ModelChoice(
        model, base=base, writes=writes, window=window, backend=backend, device=device, dtype=dtype, code=code
    )
    run_perplexity(choice, source, max_tokens, out, short_past)


@eval_app.command()
def needle(
    model: Model,
    out: Out = _OUT,
    task: Annotated[
        list[str] | None,
        Option(
            help=f"One of {', '.join(NEEDLES)}; or your own, as FILE.py:NAME. May repeat.",
            show_default="passkey, number, uuid",
        ),
    ] = None,
    lengths: Lengths = "2K,4K,8K,16K",
    samples: Samples = 100,
    haystack: Haystack = None,
    writes: Writes = True,
    window: Window = None,
    batch_size: BatchSize = None,
    seed: Seed = 0,
    glob: Glob = Texts.glob,
    encoding: Encoding = Texts.encoding,
    text_key: TextKey = Texts.text_key,
    plain: Plain = False,
    base: Base = None,
    backend: Backend = "auto",
    device: Device = "auto",
    dtype: Dtype = "auto",
    memory: MemoryCode = None,
    rule: RuleCode = None,
    mixers: MixerCode = None,
) -> None:
    """Hide a value in a long text and ask for it, at each length and depth."""
    filler = Texts(haystack or [], glob, encoding, text_key, plain).checked()
    tasks = {name: needle_task(name) for name in task or ["passkey", "number", "uuid"]}
    names, sizes = list(tasks), _lengths(lengths)
    from fastweights.lab.evals.model import ModelChoice
    from fastweights.lab.evals.recall import RecallSettings, run_needle

    settings = RecallSettings(
        tasks=names, lengths=sizes, samples=samples, haystack=filler, batch_size=batch_size, seed=seed
    )
    code = user_code(memory, rule, mixers)
    choice = ModelChoice(
        model, base=base, writes=writes, window=window, backend=backend, device=device, dtype=dtype, code=code
    )
    run_needle(choice, tasks, settings, out)


@eval_app.command()
def babilong(
    model: Model,
    babi: Annotated[
        Path | None,
        Option(help="The folder of the bAbI data set. Required.", metavar="DIR", callback=expand_home),
    ] = None,
    out: Out = _OUT,
    task: Annotated[list[str] | None, Option(help="qa1 to qa5. May repeat.", show_default="all")] = None,
    lengths: Lengths = "4K,16K,64K",
    samples: Samples = 100,
    haystack: Haystack = None,
    writes: Writes = True,
    window: Window = None,
    batch_size: BatchSize = None,
    seed: Seed = 0,
    glob: Glob = Texts.glob,
    encoding: Encoding = Texts.encoding,
    text_key: TextKey = Texts.text_key,
    plain: Plain = False,
    base: Base = None,
    backend: Backend = "auto",
    device: Device = "auto",
    dtype: Dtype = "auto",
    memory: MemoryCode = None,
    rule: RuleCode = None,
    mixers: MixerCode = None,
) -> None:
    """Spread the facts of a bAbI story through a long text, and ask its question."""
    filler = Texts(haystack or [], glob, encoding, text_key, plain).checked()
    names, sizes = _tasks(task or [*BABI_TASKS], BABI_TASKS), _lengths(lengths)
    from fastweights.lab.evals.model import ModelChoice
    from fastweights.lab.evals.recall import RecallSettings, run_babilong

    settings = RecallSettings(
        tasks=names, lengths=sizes, samples=samples, haystack=filler, batch_size=batch_size, seed=seed
    )
    code = user_code(memory, rule, mixers)
    choice = ModelChoice(
        model, base=base, writes=writes, window=window, backend=backend, device=device, dtype=dtype, code=code
    )
    run_babilong(choice, settings, babi, out)


@eval_app.command()
def surprise(
    model: Model,
    text: Annotated[
        str, Argument(help="A file. Its first document is read.", metavar="TEXT", callback=expand_home)
    ],
    out: Out = _OUT,
    max_tokens: Annotated[int, Option(min=2, max=2**18, help="Read only this many tokens.")] = 8192,
    layer: Annotated[
        int | None,
        Option(min=0, help="Which layer's memory to show, counting from 0.", show_default="the last"),
    ] = None,
    encoding: Encoding = Texts.encoding,
    text_key: TextKey = Texts.text_key,
    plain: Plain = False,
    base: Base = None,
    backend: Backend = "auto",
    device: Device = "auto",
    dtype: Dtype = "auto",
    memory: MemoryCode = None,
    rule: RuleCode = None,
    mixers: MixerCode = None,
) -> None:
    """Write a page that colours a text by the memory's surprise, rate and forgetting, or by the loss."""
    source = Texts([text], Texts.glob, encoding, text_key, plain).checked()
    from fastweights.lab.evals.model import ModelChoice
    from fastweights.lab.evals.surprise import run_surprise

    code = user_code(memory, rule, mixers)
    choice = ModelChoice(model, base=base, backend=backend, device=device, dtype=dtype, code=code)
    run_surprise(choice, source, max_tokens, layer, out)


@eval_app.command()
def locomo(
    data: Annotated[
        Path, Argument(help="LoCoMo's JSON file, or its folder.", metavar="DATA", callback=expand_home)
    ],
    out: Out = _OUT,
    conversation: Annotated[
        list[str] | None,
        Option(help="A conversation's sample_id. May repeat.", metavar="ID", show_default="all"),
    ] = None,
    budget: Annotated[float, Option(help="The share of turns that the gate keeps.")] = 0.5,
    embedder: Annotated[
        str | None,
        Option(
            help="A Hugging Face name or a folder.", show_default="all-MiniLM-L6-v2", callback=expand_home
        ),
    ] = None,
    seed: Seed = 0,
) -> None:
    """Write long conversations to an agent's memory, and count the evidence that it recalls."""
    from fastweights.lab.evals.locomo import run_locomo

    run_locomo(data, out, names=conversation or [], embedder_name=embedder, budget=budget, seed=seed)


def _tasks(names: list[str], known: tuple[str, ...]) -> list[str]:
    for name in names:
        check(known, **{"--task": name})
    return list(dict.fromkeys(names))


def _lengths(text: str) -> list[int]:
    return sorted(set(parse_lengths("--lengths", text)))
