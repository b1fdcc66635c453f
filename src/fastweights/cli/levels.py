"""`fastweights levels`. A training run's folder also names its optimizer, whose levels are listed too."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from fastweights.cli.options import Code, expand_home, with_options


@with_options()
def levels(
    folder: Annotated[Path, Argument(help="A saved model's folder.", metavar="DIR", callback=expand_home)],
    own: Code,
) -> None:
    """List the memories of a model and its optimizer, fastest first."""
    from fastweights.lab.training.folder import RunFolder
    from fastweights.lab.training.optimizers import make_optimizer
    from fastweights.optim import describe_levels
    from fastweights.pretrained.adapter.file import holds_adapter
    from fastweights.pretrained.adapter.model import AdaptedModel
    from fastweights.pretrained.loading import load_model

    code = own.load()
    if holds_adapter(folder):
        model: Any = AdaptedModel.load(folder, None, "cpu", "auto", code, flag=None)[0]
    else:
        model = load_model(folder, "cpu", code=code)
    run, optimizer = RunFolder(folder), None
    if run.has_plan():
        optimizer = make_optimizer(run.read_plan().settings.optimizer, model, None)
    print(describe_levels(model, optimizer))
