"""A stand-in for the package `safetensors`: change the import, and keep the rest.

Tensors are read into memory that their framework allocates, so none depends on the file later.
"""

from ._errors import SafetensorError
from ._open import safe_open

__all__ = ["SafetensorError", "safe_open"]
