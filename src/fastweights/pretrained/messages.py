"""Paths and names in messages."""

from fastweights.common.terminal import printable


def shown(name: object) -> str:
    """A path, or a name from a stored file, which may hold anything."""
    return printable(str(name))
