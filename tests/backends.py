"""Taking an accelerator's branches on a CPU."""

from contextlib import contextmanager
from unittest import mock

import jax

# Part of every `jit`'s key, so that no trace for one backend serves another.
_TRACED_FOR = jax.make_user_context("cpu")


@contextmanager
def pretending(backend):
    with _TRACED_FOR(backend), mock.patch.object(jax, "default_backend", return_value=backend):
        yield
