"""The `fastweights` command, with one file for each subcommand."""

from fastweights.cli.entry import main

__all__ = ["main"]
