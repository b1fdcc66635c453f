"""The `fastweights` command: it gathers the subcommands, and turns a user's mistake into one line.

A subcommand imports torch only inside its function, so that `--help` and usage errors come at once.
"""

import io
import sys

import typer

from fastweights.cli.ask import ask, chat
from fastweights.cli.bench import bench
from fastweights.cli.compare import compare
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
from fastweights.common.errors import InputError, Unavailable
from fastweights.common.terminal import escaped

_app = typer.Typer(
    help="Models that keep learning while they read.", add_completion=False, pretty_exceptions_enable=False
)
for _command in (demo, train, plot, compare, read, ask, chat, serve, forget, generate, levels, bench):
    _app.command()(_command)
_app.add_typer(eval_app, name="eval")
_app.add_typer(revisions_app, name="revisions")
_app.add_typer(memory_app, name="memory")


def main(arguments: list[str] | None = None) -> int:
    """Runs the command and returns its exit status. A mistake in the input is one line on standard error."""
    arguments = sys.argv[1:] if arguments is None else arguments
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A pipe on Windows is cp1252. What that lacks is printed as an escape, and the work goes on.
            stream.reconfigure(errors="backslashreplace")
    try:
        return _app(arguments or ["--help"], prog_name="fastweights", standalone_mode=False) or 0
    except (InputError, Unavailable) as error:
        message, status = str(error), 1
    except OSError as error:
        message, status = f"{error}; check the path, its permissions and the free disk space", 1
    except typer.TyperException as error:
        message, status = f"{' '.join(error.format_message().split()).rstrip('.')}; see --help", 2
    print("error:", escaped(message), file=sys.stderr)
    return status
