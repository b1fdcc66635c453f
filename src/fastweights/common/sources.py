"""Checksums of a user's code, so that no result is reused, and no run resumed, once it has changed."""

import ast
import hashlib
import site
import sys
from pathlib import Path


def code_checksums(reference: str) -> list[str]:
    """The SHA-256 of each file of the code that a loaded `reference` names."""
    return sorted(hashlib.sha256(content).hexdigest() for content in _sources(reference))


def code_digest(reference: str) -> str:
    """One SHA-256 for that code, which its comments, docstrings, layout and line ends do not change."""
    trees = sorted(_spelled(_parsed(source)) for source in _sources(reference))
    return hashlib.sha256("\n".join(trees).encode()).hexdigest()


def _sources(reference: str) -> list[bytes]:
    """The source that `reference` names, and what that imports from beside it.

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
    return list(sources.values())


def _spelled(node: object) -> str:
    """Like `ast.dump`, whose text changes with Python's version as nodes get new, empty fields."""
    if isinstance(node, list):
        code = (x for x in node if not (isinstance(x, ast.Expr) and isinstance(x.value, ast.Constant)))
        return f"[{','.join(map(_spelled, code))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = (f"{name}={_spelled(x)}" for name, x in ast.iter_fields(node) if x not in (None, []))
    return f"{type(node).__name__}({','.join(fields)})"


def _parsed(source: bytes) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:  # The code has loaded, so this file is one that it does not use.
        return ast.parse("")


def _imports(source: bytes) -> set[str]:
    """The top-level modules that `source` imports, inside its functions too."""
    nodes = list(ast.walk(_parsed(source)))
    plain = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    parts = [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    # A clone of this library may stand beside the user's file.
    return {name.partition(".")[0] for name in plain + parts} - {"fastweights"}
