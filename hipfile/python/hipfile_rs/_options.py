"""The keywords that every transfer takes, and what `explain` answers."""

from typing import Literal, NamedTuple, TypedDict


class Options(TypedDict, total=False):
    """The keywords that a transfer takes. A call's own win over those of its `File` or `Model`."""

    cache: Literal["auto", "use", "bypass", "noreuse"] | None
    """How to treat the page cache. "auto" leaves a model or a whole file there if it fits, and
    "noreuse" reads what is there and adds nothing. `None` is the call's default. `HIPFILE_CACHE`
    takes the place of all three."""
    priority: Literal["high", "normal", "low"]
    """Who goes first when transfers compete."""


class Explanation(NamedTuple):
    """How a transfer would be carried out, and why. Print it for each reason and its remedy."""

    backend: str | None
    """The one that would carry the most bytes: "direct", "in place", "lent" or "staged"."""
    uses_cache: bool
    """Whether the bytes would go through the page cache, and so be there afterwards."""
    caching: str | None
    """The name of the reason for that, such as "Fits" or "TooLarge". An object has none."""
    text: str

    def __str__(self) -> str:
        return self.text
