"""Agreement among the processes of a mesh. Without a mesh there is only this one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxunlearn.core.errors import InputError, StorageError

_MOST_TEXT = 2048


def is_first(mesh: Mesh | None) -> bool:
    """Whether this is the one process of the mesh that writes to a shared folder."""
    return mesh is None or bool(mesh.devices.flat[0].process_index == jax.process_index())


def from_all(mesh: Mesh | None, text: str) -> list[str]:
    """Each process's text, cut to a length that all agree on. All must call."""
    if mesh is None or not mesh.is_multi_process:
        return [text]
    own = np.frombuffer(text.encode(errors="replace")[:_MOST_TEXT].ljust(_MOST_TEXT, b"\0"), np.uint8)
    with jax.set_mesh(None):
        texts = multihost_utils.process_allgather(own)
    return [row.tobytes().rstrip(b"\0").decode(errors="replace") for row in texts]


def from_first(mesh: Mesh | None, arrays: Any) -> Any:
    """The first process's tree of arrays. All must call, with arrays of the same shapes."""
    if mesh is None or not mesh.is_multi_process:
        return arrays
    with jax.set_mesh(None):
        everyone = multihost_utils.process_allgather(arrays)
    return jax.tree.map(lambda each: np.array(each[mesh.devices.flat[0].process_index]), everyone)


@contextmanager
def failing_together(mesh: Mesh | None) -> Iterator[None]:
    """If the block fails in one process, it fails in all, which would otherwise go on or wait for ever."""
    try:
        yield
    except Exception as error:
        from_all(mesh, f"{type(error).__name__}: {error}")
        raise
    for process, failure in enumerate(from_all(mesh, "")):
        if failure:
            kind = InputError if failure.startswith(InputError.__name__) else StorageError
            raise kind(f"Process {process} failed. {failure}")
