"""NumPy and SciPy files. Nothing is unpickled."""

import contextlib
import io
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import scipy.sparse
from numpy.lib import format as npy

from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.limits import MOST_WIDTH, require_memory
from jaxunlearn.core.text import suggestion

# A file that is not compressed shows its size, so only the memory limits it.
_MOST_UNPACKED_BYTES = 2**32
_HEADER_BYTES = 2**14  # NumPy refuses longer ones


def read_array(path: Path) -> Any:
    """The array in a .npy file, or the dense array or sparse matrix in a .npz. `file.npz:name` picks one of several."""
    stem, named, name = path.name.partition(".npz:")
    path = path.with_name(f"{stem}.npz") if named else path
    with opened(path) as loaded:
        if isinstance(loaded, np.ndarray):
            return loaded
        return member(loaded, path, name) if name else _only_member(loaded, path)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """What `numpy.load` gives. An archive is read lazily, so errors inside the block are explained too."""
    try:
        with path.open("rb") as file:
            if file.peek(1).startswith(npy.MAGIC_PREFIX):
                _require_as_claimed(file, path.stat().st_size, str(path))
                file.seek(0)
            yield np.load(file, allow_pickle=False)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    except (ValueError, EOFError, KeyError, RuntimeError, tokenize.TokenError, zipfile.BadZipFile, zlib.error) as error:
        # NumPy's own advice is to allow pickles, which a config cannot and should not do.
        cause = "it is another kind of file, or holds Python objects" if "pickle" in str(error) else error
        raise InputError(
            f"{path} is not a whole .npy or .npz file of numbers or text: {cause}. "
            "Write it with numpy.save or scipy.sparse.save_npz."
        ) from error


def member(archive: Any, path: Path, name: str) -> np.ndarray:
    if name not in archive:
        raise InputError(f"{path} has no array {name!r}. {suggestion(name, archive)}")
    _require_members(archive, path, [name])
    return archive[name]


def _require_members(archive: Any, path: Path, names: list[str]) -> None:
    for entry in archive.zip.infolist():
        if {entry.filename, entry.filename.removesuffix(".npy")}.intersection(names):
            if entry.file_size > max(_MOST_UNPACKED_BYTES, path.stat().st_size):
                raise InputError(
                    f"{entry.filename} in {path} unpacks to {entry.file_size:,} bytes, over the limit of "
                    f"{_MOST_UNPACKED_BYTES:,}. Save it without compression."
                )
            with archive.zip.open(entry) as file:
                _require_as_claimed(file, entry.file_size, f"{entry.filename} in {path}")


def _require_as_claimed(file: IO[bytes], size: int, source: str) -> None:
    """NumPy allocates what a header claims before it reads, so compare that with the `size` of the file."""
    start = io.BytesIO(file.read(_HEADER_BYTES))
    read_header = npy.read_array_header_1_0 if npy.read_magic(start) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(start)
    claimed, held = math.prod(shape) * dtype.itemsize, size - start.tell()
    if not dtype.hasobject and not 0 <= claimed <= held:
        raise ValueError(f"the shape {shape} needs {claimed:,} bytes, but it holds {held:,}")
    if not claimed and shape and shape[0]:
        raise InputError(f"{source} has {shape[0]:,} rows with nothing in them: {dtype} of shape {shape}.")
    require_memory(source, min(claimed, held), "Use a part of it.")


def _only_member(archive: Any, path: Path) -> Any:
    if {"format", "shape", "data"} <= set(archive):
        _require_members(archive, path, archive.files)
        # Each row and column costs memory even if it is empty.
        if (shape := archive["shape"]).max(initial=0) > (most := max(MOST_WIDTH, archive["data"].size)):
            raise InputError(
                f"{path} holds a sparse matrix of shape {tuple(shape.tolist())}, over the limit of {most:,} a side "
                "for so few values. Leave out the empty rows and columns."
            )
        matrix = scipy.sparse.load_npz(path)
        if hasattr(matrix, "check_format"):
            matrix.check_format()  # loading does not check that the indices are in range
        return scipy.sparse.csr_array(matrix)
    if len(archive) != 1:
        raise InputError(f"{path} holds {len(archive)} arrays: {listed(archive)}. Name one, as in {path.name}:NAME.")
    return member(archive, path, archive.files[0])
