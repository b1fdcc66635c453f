"""Rules of the store's layout: its SQL is in one place, and it runs from the small package without torch."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from stores import save_embedder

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
            case ast.Attribute(attr="execute" | "value" as name):
                found.append(name)
            case ast.alias(name="sqlite3") | ast.ImportFrom(module="sqlite3"):
                found.append("sqlite3")
    return found


def test_only_the_sqlite_package_holds_sql():
    found = {file.relative_to(FOLDER).as_posix(): sql_in(file) for file in FOLDER.rglob("*.py")}
    assert {"sqlite3", "execute", "id = :id"} <= set(found["sqlite/tables.py"])
    assert {name: sql for name, sql in found.items() if sql and not name.startswith("sqlite/")} == {}


def test_the_small_package_has_all_that_its_commands_need(tmp_path):
    root = FOLDER.parents[2]
    small, full = (
        tomllib.loads((at / "pyproject.toml").read_text()) for at in (root / "packages/memory", root)
    )
    with_mcp = {*full["project"]["dependencies"], *full["project"]["optional-dependencies"]["mcp"]}
    assert set(small["project"]["dependencies"]) <= with_mcp
    for extra, names in small["project"]["optional-dependencies"].items():
        assert names == full["project"]["optional-dependencies"][extra]
    assert small["project"]["version"] == full["project"]["version"]
    for source, target in small["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"].items():
        (tmp_path / target).parent.mkdir(exist_ok=True)
        source = root / "packages/memory" / source
        (shutil.copytree if source.is_dir() else shutil.copy)(source, tmp_path / target)
    absent = {re.match(r"[\w-]+", name)[0] for name in with_mcp - set(small["project"]["dependencies"])}
    module, function = small["project"]["scripts"]["fastweights-memory"].split(":")
    script = f"""
import sys
sys.modules |= dict.fromkeys({absent})
import {module} as entry, fastweights.agents.mcp
assert entry.__file__.startswith({str(tmp_path.resolve())!r})
for line in (["add", "whale", "--embedder", "model"], ["export", "a.jsonl"], ["search", "whale today"]):
    assert entry.{function}(line) == 0
assert entry.{function}(["sync", "docs"]) == 0
import fastweights.agents.serve.server
sys.addaudithook(lambda event, _: event == "socket.connect" and sys.exit("the upstream was contacted"))
fastweights.agents.serve.server.Server.run = lambda *_: None
assert entry.main(["serve", "--base-url", "http://127.0.0.1:1/v1", "--port", "0"]) == 0
assert [entry.main(line.split()) for line in ("ask --help", "ask Who? --memory docs", "train")] == [0, 1, 2]
"""
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/a.md").write_text("Whales sing.")
    save_embedder(tmp_path / "model")
    assert "torch" in absent and b"whale" in subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path
    )
