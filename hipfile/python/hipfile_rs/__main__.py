"""The `hipfile` command."""

import signal
import sys

from . import _native


def main() -> int:
    """Runs the tool with this process's arguments, and gives its exit status."""
    # Python's own handler would hold Ctrl-C back until the tool had ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_tool(["hipfile", *sys.argv[1:]], [sys.executable, "-P", "-m", __package__])


if __name__ == "__main__":
    sys.exit(main())
