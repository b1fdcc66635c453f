"""Checks of the texts and paths that callers and imported files give. `name` is for the error's message."""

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
    """For short texts: ids, sources and tenants' names."""
    check_text(name, text, _LONGEST_NAME)


def expanded(path: str | PathLike[str]) -> Path:
    """`path` with a leading `~` expanded to the home folder."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        if Path(path).exists():
            return Path(path)
        raise InputError(
            f"{printable(str(path))} starts with ~, but names no user's home folder; "
            "write ~/ for your own, or give the full path"
        ) from None
