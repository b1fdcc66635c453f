"""Checksums of a user's code, so that a result is not reused once that code has changed."""

import ast
import hashlib
import site
import sys
from pathlib import Path


def code_checksums(reference: str) -> list[str]:
    """The SHA-256 of the source that a loaded `reference` names, and of what that imports from beside it.

    A package counts whole. Installed libraries do not count, unless `reference` is in one.
    """
    source = reference.rpartition(":")[0]
    if source.endswith(".py"):
        start = Path(source) if Path(source).exists() else Path(source).expanduser()
    else:
        top = sys.modules[source.partition(".")[0]]
        start = Path(next(iter(getattr(top, "__path__", ())), None) or str(top.__file__))
    start = start.resolve()
    installed = str(start.parent) in (*site.getsitepackages(), site.getusersitepackages())

    pending, sources = [start], {}
    while pending:
        if (path := pending.pop()).is_dir():
            pending += path.rglob("*.py")
        elif path.suffix == ".py" and path.is_file() and path not in sources:
            sources[path] = path.read_bytes()
            if not installed:
                pending += (
                    start.parent / (name + end) for name in _imports(sources[path]) for end in ("", ".py")
                )
    return sorted(hashlib.sha256(content).hexdigest() for content in sources.values())


def _imports(source: bytes) -> set[str]:
    """The top-level modules that `source` imports, inside its functions too."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # The code has loaded, so this file is one that it does not use.
        return set()
    plain = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    parts = [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    return {name.partition(".")[0] for name in plain + parts}
