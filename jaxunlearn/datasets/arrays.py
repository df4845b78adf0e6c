"""NumPy and SciPy files. Nothing is unpickled."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.datasets.text import suggestion


def read_array(path: Path) -> Any:
    """The array in a .npy file, or the dense array or sparse matrix in a .npz. `file.npz:name` picks one of several."""
    stem, named, name = path.name.partition(".npz:")
    path = path.with_name(f"{stem}.npz") if named else path
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else _member(loaded, path, name)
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


def _member(archive: Any, path: Path, name: str) -> Any:
    if name:
        if name not in archive:
            raise InputError(f"{path} has no array {name!r}. {suggestion(name, archive)}")
        return archive[name]
    if {"format", "shape", "data"} <= set(archive):
        matrix = scipy.sparse.load_npz(path)
        if hasattr(matrix, "check_format"):
            matrix.check_format()  # loading does not check that the indices are in range
        return scipy.sparse.csr_array(matrix)
    if len(archive) != 1:
        raise InputError(f"{path} holds {len(archive)} arrays: {listed(archive)}. Name one, as in {path.name}:NAME.")
    return archive[archive.files[0]]
