"""The `fastweights` command, with one file for each subcommand."""

from fastweights.cli.app import main

__all__ = ["main"]
