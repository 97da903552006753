"""Loading the pickles of a checkpoint that is not trusted to run code."""

import io
import pickle
import threading
from typing import Any

import torch

# The types that `torch.load` allows are one set for the whole process.
_SAFE_GLOBALS_LOCK = threading.Lock()


def checked(name: str, raw: io.BytesIO) -> io.BytesIO:
    """The value pickled anew, if `torch.load` finds it safe. It may also hold a `BytesIO`."""
    with _SAFE_GLOBALS_LOCK:
        allowed = torch.serialization.get_safe_globals()
        added: list[Any] = [kind for kind in (io.BytesIO, bytes) if kind not in allowed]
        try:
            with torch.serialization.safe_globals(added):
                value = torch.load(raw, weights_only=True)
        except pickle.UnpicklingError as cause:
            raise refusal(repr(name)) from cause
    # The planner unpickles without care, so it gets only bytes that we have made.
    remade = io.BytesIO()
    torch.save(value, remade)
    remade.seek(0)
    return remade


def refusal(subject: str) -> ValueError:
    return ValueError(
        f"{subject} is a pickle that could run code; if you trust the "
        "checkpoint, give the reader weights_only=False"
    )
