"""`fastweights levels`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from fastweights.training._folder import RunFolder
from fastweights.training._settings import Settings


def levels(folder: Annotated[Path, Argument(help="A folder that `train` wrote.", metavar="DIR")]) -> None:
    """List the memories of a model and its optimizer, fastest first."""
    from fastweights.optim import describe_levels
    from fastweights.training._optimizers import make_optimizer
    from fastweights.training._sampling import load_model

    model, _ = load_model(folder)
    run = RunFolder(folder)
    name = run.read_plan().settings.optimizer if run.plan_file.exists() else Settings.optimizer
    print(f"Optimizer: {name}")
    print(describe_levels(model, make_optimizer(name, model, None)))
