"""Two rules of the store's layout: SQL is in one module, and importing the store loads no model."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import fastweights.store

FOLDER = Path(fastweights.store.__file__).parent
# Keywords, and fragments of a condition such as "id = :id".
SQL = re.compile(r"\b(SELECT|INSERT|UPDATE|DELETE|REPLACE|CREATE|PRAGMA|VACUUM|WHERE|AND)\b|[=<>] ?[:?]")


def sql_in(file):
    """The strings that look like SQL, and the names through which any could be run."""
    found = []
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        match node:
            case ast.Constant(value=str(text)) if SQL.search(text):
                found.append(text)
            case ast.Attribute(attr="execute" | "value" | "_run" as name):
                found.append(name)
            case ast.alias(name="sqlite3") | ast.ImportFrom(module="sqlite3"):
                found.append("sqlite3")
    return found


def test_only_the_sqlite_module_holds_sql():
    found = {file.stem: sql_in(file) for file in FOLDER.glob("*.py")}
    assert {"sqlite3", "execute", "id = :id"} <= set(found.pop("sqlite"))
    assert {module: sql for module, sql in found.items() if sql} == {}


def test_importing_the_store_loads_neither_torch_nor_transformers():
    script = "import sys, fastweights.store; print(*{'torch', 'transformers'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []
