"""Let a strategy's signature and `help()` show the arguments that it passes on to its base class."""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from textwrap import dedent, indent
from typing import Any


def passes_on(base: type, *, but: tuple[str, ...]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Decorate an `__init__` that has its own arguments, and hands `**kwargs` to `base`'s.

    Avalanche reads the signature too, to place positional arguments in `Naive`'s order.
    """

    def decorate(init: Callable[..., None]) -> Callable[..., None]:
        @wraps(init)
        def checked(self: Any, **kwargs: Any) -> None:
            if given := [name for name in but if name in kwargs and name not in own]:
                raise ValueError(
                    f"{type(self).__name__} takes no {given[0]}. Use {base.__name__} to set one."
                )
            init(self, **kwargs)

        own, inherited = (inspect.signature(f).parameters for f in (init, base.__init__))  # type: ignore[misc]
        merged = {name: p for name, p in inherited.items() if name not in but}
        merged |= {name: p for name, p in own.items() if p.kind is not p.VAR_KEYWORD}
        vars(checked)["__signature__"] = inspect.Signature(sorted(merged.values(), key=lambda p: p.kind))
        checked.__doc__ = _documented(init.__doc__ or "", base.__init__.__doc__ or "", but)  # type: ignore[misc]
        return checked

    return decorate


def _documented(own: str, inherited: str, but: tuple[str, ...]) -> str:
    """The inherited docstring, with the entries of `own` in place of those for the arguments in `but`."""
    intro, _, entries = inspect.cleandoc(inherited).partition("Args:\n")
    kept = [entry for entry in re.split(r"\n(?=    \w)", entries) if entry.split(":")[0].strip() not in but]
    return "\n".join(
        filter(None, [f"{intro}Args:", indent(dedent(own.partition("Args:\n")[2]).rstrip(), "    "), *kept])
    )
