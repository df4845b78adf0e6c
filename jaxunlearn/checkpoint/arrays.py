"""Named arrays of any shape and dtype, written and read with Orbax. Sharded ones are never brought together."""

import contextlib
import logging
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.checkpoint import split_arrays
from jaxunlearn.core import shards
from jaxunlearn.core.errors import StorageError
from jaxunlearn.core.limits import parsed, require_memory
from jaxunlearn.core.processes import failing_together, from_all, is_first

Arrays: TypeAlias = dict[str, np.ndarray]
Index: TypeAlias = list[dict[str, Any]]

# Orbax writes beside its target first, so the target is one level down and a killed save litters only our subfolder.
_TARGET = "orbax"
_NATIVE = {np.dtype(code) for code in "?bhiqBHIQefdFD"}  # booleans, and numbers of up to 64 bits a component
# TensorStore takes a backslash for a slash and would write elsewhere. It fails on the others.
_MISREAD = re.compile(r"\\|:/|\.__lock|[\ud800-\udfff]")


def write_together(parent: Path, arrays: Mapping[str, Any], commit: Callable[[Callable[[Path], Index]], None]) -> None:
    """Run `commit(write)`, where `write(subfolder)` writes the arrays in a subfolder of `parent` and gives the index.

    If some span processes, all must call. The first runs `commit`, and the others join it to write their own shards.
    """
    mesh = next((array.sharding.mesh for array in arrays.values() if shards.spans_processes(array)), None)
    joined = False

    def write_shards(subfolder: str) -> None:
        nonlocal joined
        joined = True
        if subfolder := max(from_all(mesh, subfolder)):
            with failing_together(mesh):
                _each_split(split_arrays.write_own, parent / subfolder, arrays)

    with failing_together(mesh):
        try:
            if is_first(mesh):
                commit(lambda folder: write(folder, arrays, write_shards))
        finally:
            # The first too, if it failed early, since the others are waiting for it.
            if not joined:
                write_shards("")


def write(folder: Path, arrays: Mapping[str, Any], write_shards: Callable[[str], None]) -> Index:
    """Write the arrays, and return the index that `read` takes."""
    index, tree = [], dict[str, np.ndarray]()
    for number, (name, array) in enumerate(arrays.items()):
        if shards.is_split(array):
            index.append({"name": name, "dtype": array.dtype.name, "shape": list(array.shape)})
            # Orbax would copy all the shards to the host at once. So it lists a stand-in, which is then replaced.
            tree |= {str(number): np.zeros(1, np.uint8)} if array.size else {}
            continue
        array = np.asarray(array)
        if array.dtype.kind not in "biufcU" and not jnp.issubdtype(array.dtype, jnp.number):
            raise StorageError(f"Cannot save {name}: it holds {array.dtype}. Use arrays of numbers or text.")
        array = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
        dtype = array.dtype.str if array.dtype.kind == "U" else array.dtype.name
        index.append({"name": name, "dtype": dtype, "shape": list(array.shape)})
        # Orbax refuses empty arrays, which the index describes in full, and text, which goes as bytes.
        if array.size:
            array = np.ascontiguousarray(array)
            tree[str(number)] = array if array.dtype in _NATIVE else array.reshape(-1).view(np.uint8)
    if tree:
        with (
            _orbax("write", folder) as (_, checkpointer),
            _plainly_named(folder) as place,
            # An interrupt waits for this thread. Orbax's own would go on writing in a folder that is being erased.
            ThreadPoolExecutor(1) as writer,
        ):
            writer.submit(checkpointer.save, place / _TARGET, tree).result()
        if shards.any_split(list(arrays.values())):
            _each_split(split_arrays.create, folder, arrays)
            write_shards(folder.name)
            _each_split(split_arrays.require_complete, folder, arrays)
        _require_as_indexed(folder, index)
        # Orbax notes the absolute path here, which should not travel with a checkpoint that is shared.
        if (marker := folder / _TARGET / "commit_success.txt").exists():
            marker.write_text("Committed.\n")
    return index


def _each_split(action: Callable[[Path, Any], None], folder: Path, arrays: Mapping[str, Any]) -> None:
    with _plainly_named(folder) as place:
        for number, array in enumerate(arrays.values()):
            if shards.is_split(array) and array.size:
                action(place / _TARGET / str(number), array)


def read(folder: Path, index: Index, onto: Mapping[str, Any] | None = None) -> Arrays:
    """On the host, except that an array gets the sharding of the leaf with its name and shape in `onto`."""
    size = _require_as_indexed(folder, index)
    if onto:
        return _read_onto(folder, index, onto)
    require_memory(f"The arrays in {folder}", size, "Load them on a larger machine.", error=StorageError)
    stored = [str(number) for number, entry in enumerate(index) if math.prod(entry["shape"])]
    tree = {}
    if stored:
        with _orbax("read", folder) as (orbax, checkpointer), _plainly_named(folder) as place:
            # As NumPy, so that neither the devices nor the x64 setting of this process matter.
            as_numpy = {key: orbax.RestoreArgs(restore_type=np.ndarray) for key in stored}
            tree = checkpointer.restore(place / _TARGET, restore_args=as_numpy)
    arrays = {}
    for number, entry in enumerate(index):
        dtype, shape = np.dtype(entry["dtype"]), entry["shape"]
        arrays[entry["name"]] = (
            tree[str(number)].view(dtype).reshape(shape) if math.prod(shape) else np.zeros(shape, dtype)
        )
    return arrays


def _read_onto(folder: Path, index: Index, onto: Mapping[str, Any]) -> Arrays:
    arrays = {}
    with _plainly_named(folder) as place:
        for number, entry in enumerate(index):
            name, shape, dtype = entry["name"], tuple(entry["shape"]), np.dtype(entry["dtype"])
            sharding = onto[name].sharding if name in onto and onto[name].shape == shape else None
            if sharding is None:
                what, remedy = f"{name} in {folder}", "Pass like= a model in which it has its shape and is sharded."
                require_memory(what, _bytes(entry["shape"], entry["dtype"]), remedy, error=StorageError)
            stored = place / _TARGET / str(number)
            arrays[name] = split_arrays.read(stored, shape, dtype, sharding) if all(shape) else np.zeros(shape, dtype)
    return arrays


def _require_as_indexed(folder: Path, index: Index) -> int:
    """The arrays' bytes in all, once each is seen to be in the folder, at the size that the index gives."""
    total = 0
    for number, entry in enumerate(index):
        header = folder / _TARGET / str(number) / ".zarray"
        try:
            if math.prod(entry["shape"]):
                size, stored = _bytes(entry["shape"], entry["dtype"]), parsed(header.read_bytes())
                if not _bytes(stored["chunks"], stored["dtype"]) <= _bytes(stored["shape"], stored["dtype"]) == size:
                    raise ValueError(f"{header} gives another size")
                total += size
            else:
                np.zeros(entry["shape"], entry["dtype"])  # takes no memory, and checks the shape
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise StorageError(
                f"{folder} does not hold {entry['name']} with the shape {entry['shape']} that its manifest gives "
                f"({error}). Restore the folder from a backup, or save it again."
            ) from error
    return total


def _bytes(shape: list[int], dtype: str) -> int:
    if min(shape, default=0) < 0:
        raise ValueError("a length is negative")
    return math.prod(shape) * np.dtype(dtype).itemsize


@contextlib.contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """The folder, or a temporary link to it if Orbax would misread its name."""
    if os.name == "nt" or not _MISREAD.search(str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory() as place:
        if _MISREAD.search(place):
            raise ValueError(f"it would misread this name and that of {place}. Rename the folder, or set TMPDIR.")
        (link := Path(place, "arrays")).symlink_to(folder)
        yield link


@contextlib.contextmanager
def _orbax(verb: str, folder: Path) -> Iterator[tuple[Any, Any]]:
    import orbax.checkpoint as orbax

    # The arrays are on this host, so under `jax.distributed` Orbax must not wait for the other processes.
    own = jax.process_index()
    alone = orbax.options.MultiprocessingOptions(
        primary_host=own, active_processes={own}, barrier_sync_key_prefix=f"p{own}"
    )
    with _quiet():
        try:
            # With OCDBT, Orbax globs for its own files, and under a path like "run [1]" saves nothing readable.
            handler = orbax.PyTreeCheckpointHandler(use_ocdbt=False, multiprocessing_options=alone)
            with orbax.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
                yield orbax, checkpointer
        except MemoryError:
            raise
        except Exception as error:  # Orbax and TensorStore report a failing disk under many types.
            raise StorageError(f"Orbax could not {verb} the arrays in {folder}: {error}") from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Drop Orbax's running commentary, and leave the application's logging as it was."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    # absl configures the root logger if it finds no handler there, which would disable the user's own basicConfig.
    logger, placeholder = logging.getLogger("absl"), logging.NullHandler()
    logging.root.addHandler(placeholder)
    logger.addFilter(is_error)
    try:
        yield
    finally:
        logger.removeFilter(is_error)
        logging.root.removeHandler(placeholder)
