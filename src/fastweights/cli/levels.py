"""`fastweights levels`. A training run's folder also names its optimizer, whose levels are listed too."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from fastweights.cli.options import expand_home
from fastweights.training.folder import RunFolder


def levels(
    folder: Annotated[Path, Argument(help="A saved model's folder.", metavar="DIR", callback=expand_home)],
) -> None:
    """List the memories of a model and its optimizer, fastest first."""
    from fastweights.optim import describe_levels
    from fastweights.pretrained.loading import load_model
    from fastweights.training.optimizers import make_optimizer

    model, run, optimizer = load_model(folder, "cpu"), RunFolder(folder), None
    if run.has_plan():
        optimizer = make_optimizer(run.read_plan().settings.optimizer, model, None)
    print(describe_levels(model, optimizer))
