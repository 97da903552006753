"""A stand-in for the package `safetensors`: change the import, and keep the rest.

Tensors are read into memory that their framework allocates, so none depends on the file later.
Whatever this does not speed up is passed to that package.
"""

from typing import Any

from . import _stock
from ._errors import SafetensorError
from ._hooks import enable
from ._open import safe_open

__all__ = ["SafetensorError", "enable", "safe_open"]


def __getattr__(name: str) -> Any:
    return _stock.attribute(__name__, name)
