"""From arguments to a command, and from its errors to an exit status."""

import argparse
import contextlib
import logging
import sys
from collections.abc import Iterator, Sequence

from jaxunlearn import __version__
from jaxunlearn.cli import experiments, flower, lm, store
from jaxunlearn.core.errors import BudgetError, ForgettingError, SolverError, UnlearningError


def run(argv: Sequence[str] | None) -> tuple[int, str | None]:
    """The exit status, and what to say if the command failed."""
    # Abbreviations would become part of the interface, and break when a flag is added.
    parser = argparse.ArgumentParser("jaxunlearn", description="Machine unlearning in JAX.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    experiments.register(commands)
    store.register(commands)
    lm.register(commands)
    flower.register(commands)
    arguments = parser.parse_args(argv)
    try:
        with _progress_on_stderr():
            status = arguments.command(arguments)
        sys.stdout.flush()
        return status, None
    except UnlearningError as error:
        status = 1 if isinstance(error, BudgetError | ForgettingError | SolverError) else 2
        # JAX adds a note about the traceback to an error that is raised while it traces.
        notes = [note for note in getattr(error, "__notes__", ()) if "JAX_TRACEBACK_FILTERING" not in note]
        return status, " ".join(["error:", str(error), *notes])
    except BrokenPipeError:
        return 141, None  # the reader, such as `head`, has all that it wants
    except OSError as error:
        return 2, f"error: {error}"
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):  # XLA's name for it
            raise
        return 2, "error: There is not enough memory. Use less data, a smaller model or a smaller batch."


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
