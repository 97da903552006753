"""The adapters for `transformers`, which has no place to plug in a loader or a saver."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


def swap(undo: ExitStack, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    """Replaces an attribute by what `wrap` makes of it, until `undo` is closed."""
    if name in vars(owner):
        stock = vars(owner)[name]
        undo.callback(setattr, owner, name, stock)
    else:
        stock = getattr(owner, name)
        undo.callback(delattr, owner, name)
    setattr(owner, name, wrap(stock))
