"""The `sandbox` command."""

from replaybox._cli.group import main

__all__ = ["main"]
