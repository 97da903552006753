"""Making `from_pretrained` load through this package."""

import warnings
from contextlib import ExitStack

__all__ = ["enable"]

# The releases whose private loading code has been tested with ours.
_KNOWN_RELEASES = [f"5.{minor}" for minor in range(17, 28)]


def enable() -> ExitStack:
    """Makes every later `from_pretrained` of `transformers` read safetensors through this package.

    As a context manager, it undoes that at the block's end. On a release that it does not know,
    it warns and changes nothing.
    """
    import transformers

    if ".".join(transformers.__version__.split(".")[:2]) not in _KNOWN_RELEASES:
        warnings.warn(
            f"hipfile_rs does not know transformers {transformers.__version__}, so from_pretrained"
            f" will load in its own way; it knows {_KNOWN_RELEASES[0]} to {_KNOWN_RELEASES[-1]}",
            RuntimeWarning,
            stacklevel=2,
        )
        return ExitStack()

    from ._pretrained import install

    return install()
