"""NumPy and SciPy files. Nothing is unpickled."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.text import suggestion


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
            yield np.load(file, allow_pickle=False)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    except (ValueError, EOFError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        # NumPy's own advice is to allow pickles, which a config cannot and should not do.
        cause = "it is another kind of file, or holds Python objects" if "pickle" in str(error) else error
        raise InputError(
            f"{path} is not a whole .npy or .npz file of numbers or text: {cause}. "
            "Write it with numpy.save or scipy.sparse.save_npz."
        ) from error


def member(archive: Any, path: Path, name: str) -> np.ndarray:
    if name not in archive:
        raise InputError(f"{path} has no array {name!r}. {suggestion(name, archive)}")
    return np.asarray(archive[name])


def _only_member(archive: Any, path: Path) -> Any:
    if {"format", "shape", "data"} <= set(archive):
        matrix = scipy.sparse.load_npz(path)
        if hasattr(matrix, "check_format"):
            matrix.check_format()  # loading does not check that the indices are in range
        return scipy.sparse.csr_array(matrix)
    if len(archive) != 1:
        raise InputError(f"{path} holds {len(archive)} arrays: {listed(archive)}. Name one, as in {path.name}:NAME.")
    return archive[archive.files[0]]
