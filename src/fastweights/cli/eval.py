"""`fastweights eval`, with one subcommand for each evaluation in `fastweights.lab.evals`.

Each checks its options and reads its texts before it imports torch, so that a mistake is reported at once.
"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fastweights.cli.options import Out, expand_home, with_options
from fastweights.common.checks import check
from fastweights.lab.evals import settings
from fastweights.lab.evals.settings import ModelChoice
from fastweights.lab.samples.tasks import BABI_TASKS, Stories, needle_task

eval_app = typer.Typer(
    help="Measure one of our models, an adapter, any causal model from transformers, or an agent's memory."
)
_OUT = Path("runs/eval")


@eval_app.command()
@with_options()
def perplexity(model: ModelChoice, chosen: settings.PerplexitySettings, out: Out = _OUT) -> None:
    """Read each document as one stream, and report the loss overall and by position."""
    texts = chosen.texts_at(chosen.texts).checked()
    from fastweights.lab.evals.perplexity import run_perplexity

    run_perplexity(model, chosen, texts, out)


@eval_app.command()
@with_options()
def needle(model: ModelChoice, chosen: settings.RecallSettings, out: Out = _OUT) -> None:
    """Hide a value in a long text and ask for it, at each length and depth."""
    filler, tasks = chosen.texts_at(chosen.haystack).checked(), {x: needle_task(x) for x in chosen.tasks}
    from fastweights.lab.evals.recall import run_recall

    run_recall(model, chosen, tasks, filler, out)


@eval_app.command()
@with_options()
def babilong(model: ModelChoice, chosen: settings.BabiSettings, out: Out = _OUT) -> None:
    """Spread the facts of a bAbI story through a long text, and ask its question."""
    filler, tasks = chosen.texts_at(chosen.haystack).checked(), {}
    for name in chosen.tasks:
        check(BABI_TASKS, **{"--task": name})
        tasks[name] = Stories.read(chosen.babi, name, "test")
    from fastweights.lab.evals.recall import run_recall

    run_recall(model, chosen, tasks, filler, out)


@eval_app.command()
@with_options(but=("glob", "writes", "window"))
def surprise(model: ModelChoice, chosen: settings.SurpriseSettings, out: Out = _OUT) -> None:
    """Write a page that colours a text by the memory's surprise, rate and forgetting, or by the loss."""
    texts = chosen.texts_at([chosen.text]).checked()
    from fastweights.lab.evals.surprise import run_surprise

    run_surprise(model, chosen, texts, out)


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
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Seeds the random control.")] = 0,
) -> None:
    """Write long conversations to an agent's memory, and count the evidence that it recalls."""
    from fastweights.lab.evals.locomo import run_locomo

    run_locomo(data, out, names=conversation or [], embedder_name=embedder, budget=budget, seed=seed)
