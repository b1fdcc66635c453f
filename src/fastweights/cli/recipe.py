"""A recipe: options of `fastweights train` in a TOML file, under the names that they are typed with."""

import json
import tomllib
from pathlib import Path
from typing import Any

import typer

from fastweights.cli.options import expand_home
from fastweights.common.errors import InputError


def load_recipe(context: typer.Context, file: Path | None) -> Path | None:
    """Makes the file's values the command's defaults, so that they are checked like typed ones."""
    if file is None:
        return None
    file = expand_home(file)
    try:
        recipe = tomllib.loads(Path(file).read_text("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{file} is not TOML in UTF-8 ({error}); fix the recipe") from None
    options = {
        parameter.opts[0].removeprefix("--"): parameter
        for parameter in context.command.params
        if parameter.opts[0].startswith("--") and parameter.name not in ("recipe", "resume")
    }
    defaults = context.default_map = {}
    for key, value in recipe.items():
        if (parameter := options.get(key.replace("_", "-"))) is None:
            raise InputError(f"{file} has an unknown option {key!r}; choose from {', '.join(options)}")
        if isinstance(value, dict):
            value = [f"{name}={_as_typed(setting)}" for name, setting in value.items()]
        parts = list(map(_as_typed, value if isinstance(value, list) else [value]))
        if any("\0" in part for part in parts):
            raise InputError(f"{file} has a NUL character in {key!r}; remove it")
        if parts:
            defaults[str(parameter.name)] = parts if parameter.multiple else ",".join(parts)
    return file


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
