"""The package `safetensors` itself, for whatever this one does not speed up."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

IS_INSTALLED = find_spec("safetensors") is not None

# It is taken now, since `enable` replaces it there.
safe_open: Any = import_module("safetensors").safe_open if IS_INSTALLED else None


def module(ours: str) -> ModuleType:
    """Its module that has the place of one of ours."""
    if not IS_INSTALLED:
        raise ImportError(f"{ours} leaves this to the package safetensors, which is not installed")
    return import_module(ours.removeprefix("hipfile_rs."))


def attribute(ours: str, name: str) -> Any:
    """A `__getattr__` for one of our modules."""
    is_passed_on = IS_INSTALLED and (name == "__version__" or not name.startswith("__"))
    found = getattr(module(ours), name, None) if is_passed_on else None
    # An import of one of our modules asks for it here first.
    if found is None or isinstance(found, ModuleType):
        raise AttributeError(f"module {ours!r} has no attribute {name!r}")
    return found
