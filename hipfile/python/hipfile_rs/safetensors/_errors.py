"""The exception that code written for `safetensors` expects."""

from typing import TYPE_CHECKING

from ._stock import IS_INSTALLED

__all__ = ["SafetensorError"]

# Where that package is installed, an `except` that names its class must catch ours.
if not TYPE_CHECKING and IS_INSTALLED:
    from safetensors import SafetensorError
else:

    class SafetensorError(Exception):
        """A file is not safetensors, or cannot give or take what was asked."""
