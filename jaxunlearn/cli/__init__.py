"""The `jaxunlearn` command. Each command imports what it needs when it runs, so `--help` starts no JAX."""

import contextlib
import sys
from collections.abc import Sequence

from jaxunlearn.cli import interrupts, streams

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 0 for success, 1 for a failed check, 2 for bad input and 130 for Ctrl-C."""

    def run() -> tuple[int, str | None]:
        from jaxunlearn.cli import dispatch  # only now, so that Ctrl-C is heard during these imports too

        return dispatch.run(argv)

    with streams.usable():
        try:
            status, problem = interrupts.interruptible(run)
        except KeyboardInterrupt:
            status, problem = interrupts.STATUS, "interrupted"
        if problem is not None:
            with contextlib.suppress(OSError):
                print(f"jaxunlearn: {problem}", file=sys.stderr)
    return status
