"""The `fastweights` command: it gathers the subcommands.

A subcommand imports torch only inside its function, so that `--help` and usage errors come at once.
"""

import typer

from fastweights.cli.ask import ask, chat
from fastweights.cli.bench import bench
from fastweights.cli.compare import compare
from fastweights.cli.convert import convert
from fastweights.cli.demo import demo
from fastweights.cli.eval import eval_app
from fastweights.cli.generate import generate
from fastweights.cli.levels import levels
from fastweights.cli.memory import memory_app
from fastweights.cli.plot import plot
from fastweights.cli.read import read
from fastweights.cli.revisions import forget, revisions_app
from fastweights.cli.serve import serve
from fastweights.cli.train import train

app = typer.Typer(
    help="Models that keep learning while they read.", add_completion=False, pretty_exceptions_enable=False
)
for _command in (
    demo,
    train,
    plot,
    compare,
    convert,
    read,
    ask,
    chat,
    serve,
    forget,
    generate,
    levels,
    bench,
):
    app.command()(_command)
app.add_typer(eval_app, name="eval")
app.add_typer(revisions_app, name="revisions")
app.add_typer(memory_app, name="memory")
