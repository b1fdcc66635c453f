"""Callers' values, checked. Each message names the value by `name`."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any

from fastweights.common.errors import InputError
from fastweights.common.terminal import printable

LONGEST_TEXT, _LONGEST_NAME = 20_000, 500


def check_text(name: str, text: Any, longest: int = LONGEST_TEXT) -> None:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a str, not {type(text).__name__}")
    if len(text) > longest:
        raise InputError(f"{name} has {len(text):,} characters, over the limit of {longest:,}; shorten it")
    if not text.strip():
        raise InputError(f"{name} is empty; give some text")
    try:
        text.encode()
    except UnicodeError:
        raise InputError(f"{name} is not valid Unicode (it has a lone surrogate); give it as UTF-8") from None


def check_name(name: str, text: Any) -> None:
    check_text(name, text, _LONGEST_NAME)


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r:.40}; choose one of {', '.join(choices)}")


def check_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) < 2**53:
        raise InputError(f"{name} is {value!r:.40}; give a whole number from {least}")


def check_number(name: str, value: Any, most: float = 1) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) <= most or value == math.inf:
        limit = "" if most == math.inf else f" to {most:g}"
        raise InputError(f"{name} is {value!r:.40}; give a number from 0{limit}")


def expanded(path: str | PathLike[str]) -> Path:
    """With the home folder in place of a first ~."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        if Path(path).exists():
            return Path(path)
        raise InputError(
            f"{printable(str(path))} starts with ~, but names no user's home folder; "
            "write ~/ for your own, or give the full path"
        ) from None
