"""Flags that are derived from settings dataclasses."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest
import typer

from fastweights.cli.options import Given, ModelCode, Recipe, with_options
from fastweights.common.checks import Size
from fastweights.common.errors import InputError
from fastweights.common.options import option, parse_change, parse_lengths


@dataclass(frozen=True, kw_only=True)
class Settings:
    files: list[str] = option(..., "Files.", flag="FILE...", path=True)
    batch_size: Size = option(4, "Rows.", envvar="ROWS")
    writes: bool = option(True, "Whether to write.")
    lengths: Sequence[int] = option((8, 16), "Lengths.", parse=parse_lengths)
    changes: dict[str, int] = option({}, "Changes.", flag="--set", parse=parse_change)
    memory: Path | None = option(None, "A folder.")
    code: ModelCode


def parsed(line, kind=Settings, but=()):
    seen = []

    @with_options(but)
    def command(settings: kind, recipe: Recipe = None):
        seen.append(settings)

    (app := typer.Typer()).command()(command)
    app(line.split(), standalone_mode=False)
    return seen[0]


def test_flags_fill_a_dataclass():
    assert parsed("a") == Settings(files=["a"], code=ModelCode())
    assert parsed("~/a b --no-writes --lengths 1K --memory m --model-memory f.py:M") == Settings(
        files=[str(Path.home() / "a"), "b"],
        writes=False,
        lengths=[1024],
        memory=Path("m"),
        code=ModelCode(memory="f.py:M"),
    )


def test_a_command_can_tell_what_was_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROWS", "4")
    Path("r.toml").write_text("writes = true\n[set]\na = 1\nb = 1")
    given = parsed("a --recipe r.toml --set b=2", Given[Settings], but=["code"])
    assert given == {"files": ["a"], "batch_size": 4, "writes": True, "changes": {"a": 1, "b": 2}}
    assert given.typed == {"files", "changes"}


def test_a_mistake_names_the_flag():
    with pytest.raises(InputError, match="--batch-size is 0; give a whole number from 1"):
        parsed("a --batch-size 0")
    with pytest.raises(typer.TyperException, match="--writes"):
        parsed("a --writes", but=["writes"])
