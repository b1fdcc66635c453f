"""Checksums of a user's code, so that no result is reused, and no run resumed, once it has changed.

A model refuses to load with edited code, so `code_digest` overlooks edits that cannot change what it does. A
comparison only runs a trial again, and names its stored trials by the plain `code_checksums`.
"""

import ast
import hashlib
import re
import site
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path


def code_checksums(reference: str) -> list[str]:
    """The SHA-256 of each file of the code that a loaded `reference` names."""
    return sorted(hashlib.sha256(content).hexdigest() for content in _sources(reference))


def code_digests(flags: Mapping[str, Iterable[str]]) -> dict[str, str]:
    """For the loaded references given to each flag, a digest by flag and name, as in "--rule Descent"."""
    digests: dict[str, str] = {}
    for flag, references in flags.items():
        for given in references:
            reference = re.sub(r"^[\w-]+=", "", given) if flag == "--mixer" else given
            if not reference.startswith("fastweights.") or ".py:" in reference:  # An upgrade is no edit.
                key = f"{flag} {reference.rpartition(':')[2]}"
                digests[key] = digests.get(key, "") + code_digest(reference)  # Two may share a name.
    return digests


def code_digest(reference: str) -> str:
    """One SHA-256 for that code. Comments, docstrings, layout and unused definitions do not change it."""
    trees = list(map(_parsed, _sources(reference)))
    unused, used = {node for tree in trees for node in tree.body}, {reference.rpartition(":")[2]}
    while found := {node for node in unused if not _defined(node) or _defined(node) & used}:
        unused -= found
        for part in (part for node in found for part in ast.walk(node)):
            # A variable, an attribute and an import may each name a definition.
            used.update(word for _, word in ast.iter_fields(part) if isinstance(word, str))
    if not used & {"globals", "vars", "getattr", "eval"}:  # These can reach a name that is spelled nowhere.
        for tree in trees:
            tree.body = [node for node in tree.body if node not in unused]
    return hashlib.sha256("\n".join(sorted(map(_spelled, trees))).encode()).hexdigest()


def _defined(node: ast.stmt) -> set[str]:
    """The names that `node` binds, if it does nothing else. A decorator may register its function."""
    match node:
        case ast.ClassDef() | ast.FunctionDef(decorator_list=[]):
            return {node.name}
        case ast.Assign(targets=[ast.Name(name)]):
            return {name}
        case ast.Import() | ast.ImportFrom():
            return {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
    return set()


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
