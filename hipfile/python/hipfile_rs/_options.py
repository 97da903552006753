"""The keywords that every transfer takes, and what `explain` answers."""

from typing import Literal, NamedTuple, TypedDict, cast

from ._native import Checking, Hints


class Options(TypedDict, total=False):
    """The keywords that a transfer takes. A call's own win over those of its `File` or `Model`."""

    cache: Literal["auto", "use", "bypass", "noreuse"] | None
    """How to treat the page cache. "auto" leaves a model or a whole file there if it fits, and
    "noreuse" reads what is there and adds nothing. `None` is the call's default. `HIPFILE_CACHE`
    takes the place of all three."""
    priority: Literal["high", "normal", "low"]
    """Who goes first when transfers compete."""


class LoadOptions(Options, total=False):
    """The keywords that a load of a model takes."""

    check: Literal["auto", "all", "off"]
    """Which bytes to compare with their checksums, if they were saved with any. "auto" checks each
    block of 256 KiB that is read whole, and so all of a whole tensor. "all" reads more, so as to
    check any slice. A block that does not match is read once more, and is then a `ChecksumError`."""


def for_transfer(options: LoadOptions) -> Options:
    return cast(Options, {key: value for key, value in options.items() if key != "check"})


def parse_load(options: LoadOptions) -> tuple[Hints, Checking]:
    """Raises for a keyword or a value that is wrong."""
    return Hints(**for_transfer(options)), Checking(options.get("check", "auto"))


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
