"""The `adahat` command, as a function."""

from adahat_avalanche._internal.cli import main

__all__ = ["main"]
