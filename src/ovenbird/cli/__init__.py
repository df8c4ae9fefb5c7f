"""The command line. Its modules import anything heavy inside their commands, so that `--help` is instant."""

from ovenbird.cli.app import main

__all__ = ["main"]
