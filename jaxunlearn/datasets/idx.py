"""The IDX files that MNIST and Fashion-MNIST come in."""

import gzip
import math
import struct
import zlib
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import InputError
from jaxunlearn.datasets.images import File, image_dataset, local_path, require_fits

_GZIP = b"\x1f\x8b"
_PIECE_BYTES = 2**24
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(images: File, labels: File) -> Dataset:
    """A pair of IDX files, gzipped or not. A row's id is its position in them."""
    x, y = _read(local_path("images", images)), _read(local_path("labels", labels))
    if x.ndim == 1:
        raise InputError(f"{images} holds one value a row, as a file of labels does. Pass the images first.")
    return image_dataset(f"{images} with {labels}", x, y)


def _read(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            return _parse(gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file, path)
    except (EOFError, zlib.error, gzip.BadGzipFile, struct.error) as error:
        raise InputError(f"{path} is cut short or damaged ({error}). Fetch it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _parse(file: BufferedIOBase, path: Path) -> np.ndarray:
    zero, code, axes = struct.unpack(">HBB", start := file.read(4))
    if zero or code not in _TYPES or not 1 <= axes <= 4:
        raise InputError(f"{path} is not an IDX file of images or labels: it starts with {start!r}. Check the path.")
    shape, dtype = struct.unpack(f">{axes}I", file.read(4 * axes)), np.dtype(_TYPES[code])
    if not (size := math.prod(shape) * dtype.itemsize):
        raise InputError(f"{path} holds nothing: its shape is {shape}.")
    require_fits(path, size, shape[0])
    # In pieces, to allocate only what is there. A byte more finds any excess, and makes gzip verify its checksum.
    body = bytearray()
    while piece := file.read(min(_PIECE_BYTES, size + 1 - len(body))):
        body += piece
    if len(body) != size:
        found = "more" if len(body) > size else f"only {len(body):,}"
        raise InputError(f"{path} should hold {size:,} bytes for its shape {shape}, but has {found}. Fetch it again.")
    return np.frombuffer(body, dtype).reshape(shape)
