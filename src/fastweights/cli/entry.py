"""Running a command line, and turning a user's mistake into one line.

Only the command that is named is imported. It imports torch only inside its function, so that `--help` and
usage errors come at once.
"""

import atexit
import gc
import io
import sys
from collections.abc import Sequence
from functools import partial
from pkgutil import resolve_name

from typer import Typer, TyperException

from fastweights.common.errors import InputError, Unavailable, is_small_install
from fastweights.common.terminal import escaped

# By its name, where in this package each command, or group of commands, is.
_COMMANDS = {
    "demo": "demo:demo",
    "train": "train:train",
    "plot": "plot:plot",
    "compare": "compare:compare",
    "convert": "convert:convert",
    "read": "read:read",
    "ask": "ask:ask",
    "chat": "ask:chat",
    "serve": "serve:serve",
    "forget": "revisions:forget",
    "generate": "generate:generate",
    "levels": "levels:levels",
    "bench": "bench:bench",
    "eval": "eval:eval_app",
    "revisions": "revisions:revisions_app",
    "memory": "memory:memory_app",
}
_WITHOUT_TORCH = ("ask", "chat", "serve", "memory")
_HELP = "Models that keep learning while they read."


def main(arguments: list[str] | None = None, group: Sequence[str] = ()) -> int:
    """Runs the command and returns its exit status. A mistake in the input is one line on standard error."""
    if arguments is None:
        # torch and transformers make a million objects that live until the end. The collector would go
        # through all of them several times while they load, and again at the exit, for over a second in all.
        young, middle, _ = gc.get_threshold()
        gc.set_threshold(young, middle, 200)  # The imports take about half as many collections of the middle.
        atexit.register(gc.freeze)
        arguments = sys.argv[1:]
    arguments = [*group, *(arguments or ["--help"])]
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A pipe on Windows is cp1252. What that lacks is printed as an escape, and the work goes on.
            stream.reconfigure(errors="backslashreplace")
    try:
        return _app(arguments[0])(arguments, prog_name="fastweights", standalone_mode=False) or 0
    except (InputError, Unavailable) as error:
        message, status = str(error), 1
    except ModuleNotFoundError:
        if not is_small_install():
            raise
        message, status = "fastweights-memory lacks what this needs; install all of fastweights", 1
    except OSError as error:
        message, status = f"{error}; check the path, its permissions and the free disk space", 1
    except TyperException as error:
        message, status = f"{' '.join(error.format_message().split()).rstrip('.')}; see --help", 2
    print("error:", escaped(message), file=sys.stderr)
    return status


# The script of the package fastweights-memory.
memory_main = partial(main, group=["memory"])


def _app(named: str) -> Typer:
    """With the command that is `named` alone, or with all if there is no such one."""
    names = _WITHOUT_TORCH if is_small_install() else _COMMANDS
    app = Typer(help=_HELP, callback=lambda: None, add_completion=False, pretty_exceptions_enable=False)
    for name in [named] if named in names else names:
        command = resolve_name(f"fastweights.cli.{_COMMANDS[name]}")
        if isinstance(command, Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app
