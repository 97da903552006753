"""The child's side of hipfile/cli/src/harness/child.rs: questions and answers in lines of JSON."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]


def serve(start: Callable[[Json], object], answer: Callable[[Json], object]) -> None:
    """Gives the first line of standard input to `start`, and each later one to `answer`."""
    # What a library prints goes to standard error, and not among the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for number, line in enumerate(sys.stdin):
        try:
            reply = {"ok": (answer if number else start)(json.loads(line))}
        except Exception as error:  # noqa: BLE001 - no failure of one peer may stop the others.
            reply = {"error": " ".join(f"{type(error).__name__}: {error}".split())}
        print(json.dumps(reply), file=answers, flush=True)
