"""Standard streams that may be closed or full."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def usable() -> Iterator[None]:
    """Within this, both streams exist, and printing to a closed standard output is an OSError, as to a full one."""
    with contextlib.ExitStack() as stack:
        if sys.stdout is None:
            stack.enter_context(contextlib.redirect_stdout(stack.enter_context(_nowhere(os.O_RDONLY))))
        if sys.stderr is None:
            stack.enter_context(contextlib.redirect_stderr(stack.enter_context(_nowhere(os.O_WRONLY))))
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a label may not fit the terminal's encoding
        stack.callback(drop_unwritten)
        yield


def drop_unwritten() -> None:
    """Give up on text that a stream will not take, or Python would fail on it again at exit."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            with _nowhere(os.O_WRONLY) as sink, contextlib.suppress(OSError):
                os.dup2(sink.fileno(), stream.fileno())


def _nowhere(access: int) -> io.TextIOWrapper:
    return os.fdopen(os.open(os.devnull, access), "w", errors="backslashreplace")
