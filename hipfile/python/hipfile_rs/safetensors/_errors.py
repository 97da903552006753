"""The exception that code written for `safetensors` expects."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

__all__ = ["SafetensorError"]

# Where that package is installed, an `except` that names its class must catch ours.
if not TYPE_CHECKING and find_spec("safetensors"):
    from safetensors import SafetensorError
else:

    class SafetensorError(Exception):
        """A file is not safetensors, or cannot give or take what was asked."""
