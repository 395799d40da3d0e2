"""The command line."""

from symdims._cli.command import main

__all__ = ["main"]
