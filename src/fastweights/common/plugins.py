"""Loading an object from a file or a module that the user names, as in `--memory my_memory.py:Memory`.

This runs the user's code. So a reference must come from the command line, and never from a checkpoint or a
run's folder.
"""

import hashlib
import importlib
import importlib.util
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from fastweights.common.errors import InputError, first_line

_FORMS = "FILE.py:NAME or MODULE:NAME"


def names_code(name: str) -> bool:
    """Whether `name` is meant as a reference, for an option that also takes the names of shipped things."""
    return ":" in name or name.endswith(".py")


def load_object(reference: str) -> Any:
    """The object that "file.py:name" or "package.module:name" refers to.

    A file may import the modules beside it, and a module may be in the current folder. Either runs only once
    in a process, so the same reference gives the same object again.
    """
    source, _, name = reference.rpartition(":")  # The last colon, as a Windows path has one too.
    is_file = source.endswith(".py")
    if not name.isidentifier() or not (is_file or all(map(str.isidentifier, source.split(".")))):
        raise InputError(f"{reference!r} names no Python object; write {_FORMS}")
    file = Path(os.path.expanduser(source)).resolve()  # noqa: PTH111 (`Path`'s raises for an unknown user)
    if is_file and not file.is_file():
        raise InputError(f"there is no file {source}; check the path in {reference}")
    # The folder goes last, so that a random.py in it hides no library. It stays, for imports in functions.
    if (folder := str(file.parent if is_file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    try:
        module = _import_file(file) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:  # A script may parse arguments, and exit, when it is imported.
        missing = error.name if isinstance(error, ModuleNotFoundError) and not is_file else None
        if missing and f"{source}.".startswith(f"{missing}."):  # It, and not a module that it imports.
            remedy = f"install it, or name its file, as in FILE.py:{name}"
            raise InputError(f"there is no module {source}; {remedy}") from None
        raise InputError(f"cannot load {source} ({_explain(error)}); fix that line") from error
    if not hasattr(module, name):
        names = ", ".join(_own_names(module))
        raise InputError(f"{source} has no {name!r}; " + (f"choose from {names}" if names else "define it"))
    return getattr(module, name)


def _import_file(file: Path) -> ModuleType:
    # Under its own name if that is free, so that a module beside it gets the same objects by importing it.
    found = importlib.util.find_spec(file.stem) if file.stem.isidentifier() else None
    if found and found.origin and Path(found.origin).resolve() == file:
        return importlib.import_module(file.stem)
    name = "fastweights_user_" + hashlib.sha256(os.fsencode(file)).hexdigest()[:12]
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader  # A file that ends in .py has both.
        # `dataclass` looks its module up while the file is still running.
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _explain(error: BaseException) -> str:
    """The error, and the line that led to it: the last in the user's folder, not one deep in a library."""
    kind = type(error).__name__
    if isinstance(error, SyntaxError) and error.filename:
        return f"{Path(error.filename).name}, line {error.lineno}: {kind}: {error.msg}"
    gist = f"{kind}: {first_line(error)}".removesuffix(": ")
    frames = traceback.extract_tb(error.__traceback__)
    if (entry := next((frame for frame in frames if frame.name == "<module>"), None)) is None:
        return gist
    last = [frame for frame in frames if Path(frame.filename).parent == Path(entry.filename).parent][-1]
    return f"{Path(last.filename).name}, line {last.lineno}: {gist}"


def _own_names(module: ModuleType) -> list[str]:
    """The module's public names, without the modules, classes and functions that it only imports."""

    def is_imported(value: Any) -> bool:
        defines = hasattr(value, "__qualname__") and getattr(value, "__module__", None) != module.__name__
        return defines or isinstance(value, ModuleType)

    found = (name for name, value in vars(module).items() if name[0] != "_" and not is_imported(value))
    return list(getattr(module, "__all__", found))
