"""Makes other libraries' calls of `safetensors` come here.

That package has no place to plug in. So each name in any module that is bound to one of its
functions is bound to ours, and modules that are imported later find ours in that package itself.
"""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from .._native import is_forked
from .._pack import is_plain
from . import _save, _stock
from ._open import safe_open

SaveFile = Callable[[Any, str | os.PathLike[str], Any], None]

# While it is set, it takes this context's saves of PyTorch's tensors.
diverted_saves: ContextVar[SaveFile | None] = ContextVar("hipfile_rs.saves", default=None)

_is_enabled = False


def enable() -> ExitStack:
    """Makes all code in this process open and save safetensors files through this package.

    That includes libraries that have been imported already. Files are saved as `safetensors`
    itself lays them out, and are durable once the call returns.

    To undo it, call the result's `close`, or use it as a context manager.
    """
    global _is_enabled
    undo = ExitStack()
    if not _is_enabled:
        pairs = _replacements()
        _rebind(pairs)
        _is_enabled = True
        undo.callback(_disable, pairs)
    return undo


def _disable(pairs: tuple[tuple[Any, Any], ...]) -> None:
    global _is_enabled
    _is_enabled = False
    _rebind(tuple((ours, stock) for stock, ours in pairs))


def _rebind(pairs: tuple[tuple[Any, Any], ...]) -> None:
    """Binds the second of a pair wherever another package's module has the first."""
    replacements = {id(old): new for old, new in pairs}
    for module_name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and module_name.split(".")[0] != "hipfile_rs":
            # A plain lookup would make a lazy module import itself.
            names = object.__getattribute__(module, "__dict__")
            for name, value in list(names.items()):
                if id(value) in replacements:
                    names[name] = replacements[id(value)]


class _SafeOpen(safe_open):
    """Each `load_file` calls this. It differs from ours so that only it is taken out again."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        is_known = kwargs.keys() <= {"filename", "framework", "device", "backend"}
        if _is_enabled and is_known:
            return super().__new__(cls, *args, **kwargs)
        return _stock.safe_open(*args, **kwargs)


@cache
def _replacements() -> tuple[tuple[Any, Any], ...]:
    """Each function of `safetensors`, with ours. Its `save_model` and JAX's save call these."""
    _stock.module(__package__)
    pairs: list[tuple[Any, Any]] = [(_stock.safe_open, _SafeOpen)]
    for framework in filter(find_spec, ["numpy", "torch"]):
        stock = import_module(f"safetensors.{framework}").save_file
        pairs.append((stock, _while_enabled(stock, saving_like(stock, framework))))
    return tuple(pairs)


def _while_enabled(stock: Callable[..., None], ours: Callable[..., None]) -> Callable[..., None]:
    """A library may keep the result where `_disable` cannot find it."""
    return wraps(stock)(lambda *args, **kwargs: (ours if _is_enabled else stock)(*args, **kwargs))


def saving_like(stock: Callable[..., None], framework: str) -> Callable[..., None]:
    """A `save_file` that gives the same bytes as `stock`, and leaves to it what only it can save."""
    describe = import_module(f"{__package__}.{framework}")._describe
    first_name = "tensors" if framework == "torch" else "tensor_dict"
    names = [first_name, "filename", "metadata"]

    def save_file(*args: Any, **kwargs: Any) -> None:
        given = dict(zip(names, args, strict=False)) | kwargs
        is_known = len(given) == len(args) + len(kwargs) and {*names[:2]} <= given.keys() <= {
            *names
        }
        if not is_known or is_forked() or not _are_plain(given[first_name], framework):
            return stock(*args, **kwargs)
        tensors, filename, metadata = given[first_name], given["filename"], given.get("metadata")
        if framework == "torch" and (divert := diverted_saves.get()) is not None:
            return divert(tensors, filename, metadata)
        return _save.save(describe(tensors), filename, metadata, {}, is_like_stock=True)

    return save_file


def _are_plain(tensors: Any, framework: str) -> bool:
    if not isinstance(tensors, dict):
        return False
    if framework == "numpy":
        return all(isinstance(it, sys.modules["numpy"].ndarray) for it in tensors.values())
    return all(
        isinstance(it, sys.modules["torch"].Tensor) and is_plain(it) and (it.is_cpu or it.is_cuda)
        for it in tensors.values()
    )
