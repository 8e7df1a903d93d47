"""The `itgen` command: parsing and printing only."""

from itgen.cli.entry import main

__all__ = ["main"]
