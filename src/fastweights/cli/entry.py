"""Running a command line, and turning a user's mistake into one line."""

import atexit
import gc
import io
import sys
from importlib.util import find_spec

import typer

from fastweights.common.errors import InputError, Unavailable
from fastweights.common.terminal import escaped


def main(arguments: list[str] | None = None) -> int:
    """Runs the command and returns its exit status. A mistake in the input is one line on standard error."""
    arguments = _as_whole_process() if arguments is None else arguments
    # An MCP host waits for `memory serve`, which needs none of the other commands' imports.
    if arguments[:1] == ["memory"] and arguments[1:]:
        return memory_main(arguments[1:], "fastweights memory")
    if arguments[:1] == ["serve"]:
        return serve_main(arguments[1:], "fastweights serve")
    if find_spec("fastweights.lab"):
        from fastweights.cli.app import app
    else:  # The package fastweights-memory has the commands that need no torch.
        from fastweights.cli import ask, memory, serve

        app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
        for command in (ask.ask, ask.chat, serve.serve):
            app.command()(command)
        app.add_typer(memory.memory_app, name="memory")
    return _run(app, "fastweights", arguments)


def memory_main(arguments: list[str] | None = None, name: str = "fastweights-memory") -> int:
    """`fastweights memory` alone, for the package fastweights-memory."""
    from fastweights.cli.memory import memory_app

    return _run(memory_app, name, _as_whole_process() if arguments is None else arguments)


def serve_main(arguments: list[str] | None = None, name: str = "fastweights-serve") -> int:
    """`fastweights serve` alone, for the same package."""
    from fastweights.cli.serve import serve

    (app := typer.Typer(add_completion=False, pretty_exceptions_enable=False)).command()(serve)
    return _run(app, name, _as_whole_process() if arguments is None else arguments)


def _as_whole_process() -> list[str]:
    """Sets up a process that does nothing but run the command, and returns its arguments.

    torch and transformers make a million objects that live until the end. The collector would go through all
    of them several times while they load, and again at the exit, for over a second in all.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 200)  # The imports take about half as many collections of the middle.
    atexit.register(gc.freeze)
    return sys.argv[1:]


def _run(app: typer.Typer, name: str, arguments: list[str]) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A pipe on Windows is cp1252. What that lacks is printed as an escape, and the work goes on.
            stream.reconfigure(errors="backslashreplace")
    try:
        return app(arguments or ["--help"], prog_name=name, standalone_mode=False) or 0
    except (InputError, Unavailable) as error:
        message, status = str(error), 1
    except ModuleNotFoundError:
        if find_spec("fastweights.lab"):
            raise
        message, status = "fastweights-memory lacks what this needs; install all of fastweights", 1
    except OSError as error:
        message, status = f"{error}; check the path, its permissions and the free disk space", 1
    except typer.TyperException as error:
        message, status = f"{' '.join(error.format_message().split()).rstrip('.')}; see --help", 2
    print("error:", escaped(message), file=sys.stderr)
    return status
