"""Task, class and file names, which are data and may hold any character."""

import unicodedata
from collections.abc import Sequence

_JOINERS = "\u200c\u200d"  # Invisible, but part of Persian words and of emoji.
_UNSAFE = {"Cc", "Cf", "Cs", "Zl", "Zp"}  # Controls, direction marks, undecodable bytes and line breaks


def canonical(name: str) -> str:
    """One spelling for each name: macOS stores "é" as two characters, and keyboards type it as one."""
    return unicodedata.normalize("NFC", name)


def printable(text: object) -> str:
    """The text, with an escape for each character that could steer a terminal or break a line."""
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in _UNSAFE and char not in _JOINERS else char
        for char in str(text)
    )


def listed(names: Sequence[str], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
