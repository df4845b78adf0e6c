"""The `jaxunlearn` command. Each command imports what it needs when it runs, so `--help` starts no JAX."""

import argparse
import contextlib
import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from importlib import metadata

from jaxunlearn.cli import experiments, lm, store
from jaxunlearn.core.errors import BudgetError, SolverError, UnlearningError

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 0 for success, 1 for a failed check and 2 for bad input."""
    # Abbreviations would become part of the interface, and break when a flag is added.
    parser = argparse.ArgumentParser("jaxunlearn", description="Machine unlearning in JAX.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"%(prog)s {metadata.version('jaxunlearn')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    experiments.register(commands)
    store.register(commands)
    lm.register(commands)
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label may not fit the terminal's encoding
    try:
        with _progress_on_stderr():
            status = arguments.command(arguments)
        sys.stdout.flush()
        return status
    except UnlearningError as error:
        print("jaxunlearn: error:", error, *getattr(error, "__notes__", ()), file=sys.stderr)
        return 1 if isinstance(error, BudgetError | SolverError) else 2
    except OSError as error:
        try:
            sys.stdout.flush()
        except OSError:
            # Python would complain again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return 141  # the reader, such as `head`, has all that it wants
        print("jaxunlearn: error:", error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("jaxunlearn: interrupted", file=sys.stderr)
        return 130


@contextlib.contextmanager
def _progress_on_stderr() -> Iterator[None]:
    log, handler = logging.getLogger("jaxunlearn"), logging.StreamHandler(sys.stderr)
    level, propagate = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False  # Orbax gives the root logger a handler, which would print every line again
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
