"""The command line: parse, call, print."""

from surgery.cli.commands import main

__all__ = ["main"]
