"""Texts and images of any size. A batch is a vector of objects: `str`; or `bytes` of a file and uint8 arrays."""

import hashlib
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from jaxunlearn.core.data import frames
from jaxunlearn.core.data.mixed import Mixed
from jaxunlearn.core.errors import InputError, listed

Kind: TypeAlias = Literal["texts", "images"]

# How the files begin that Pillow opens most often: PNG, JPEG, GIF, WebP, BMP, both orders of TIFF, and PNM.
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"BM", b"II*\0", b"MM\0*", b"P5\n", b"P6\n")
_MOST_CHANNELS = 4
# Where a row of `packed` has these for its shape, it is a file.
_NO_SHAPE = (0, 0, 0)


class _Fault(NamedTuple):
    """Stands in for a row that is neither a text nor an image, until its id is known."""

    reason: str


def is_raw(batch: Any) -> bool:
    return isinstance(batch, np.ndarray) and batch.dtype == object


def kind_of(batch: Any) -> Kind | None:
    """What most of its rows are. None for numbers, and for no rows."""
    kinds = Counter(filter(None, map(_kind, batch))) if is_raw(batch) else Counter()
    return kinds.most_common(1)[0][0] if kinds else None


def require_unmixed(batch: Any) -> None:
    if isinstance(rows := frames.as_columns(batch)[0] if frames.is_pandas(batch) else batch, Mixed):
        raise InputError(
            f"This model takes only numbers, with no NaN, but {rows.obstacle() or 'the rows are a mixed DataFrame'}. "
            "Encode and fill the columns in a scikit-learn Pipeline, and pass that to ju.linear.from_sklearn or "
            "ju.sisa.fit, so that the encoding forgets too."
        )


def require_numbers(batch: Any) -> None:
    require_unmixed(batch)
    if is_raw(batch):
        raise InputError(
            f"The rows are raw {kind_of(batch) or 'texts or images'}, but this model takes arrays of numbers of one "
            "shape. Encode them first, as ju.pretrained.load(name).embed(rows) does, or use ju.pretrained.fit."
        )


def is_row(value: Any) -> bool:
    """Whether its type alone makes it a text or an image."""
    return isinstance(value, _row_types())


def is_pixels(value: Any) -> bool:
    if not (isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.size):
        return False
    return value.ndim == 2 or (value.ndim == 3 and value.shape[2] <= _MOST_CHANNELS)


def is_image_file(content: bytes) -> bool:
    return content.startswith(_SIGNATURES) or content[4:8] == b"ftyp"  # AVIF and HEIF


def has_files(batch: Any) -> bool:
    return is_raw(batch) and any(isinstance(row, Path) for row in batch)


def as_raw(x: Any) -> np.ndarray | None:
    """A private batch, if `x` lists texts or images. Its files are still paths, and `faults` finds its bad rows."""
    if isinstance(x, list | tuple):
        if any(issubclass(kind, _row_types()) for kind in set(map(type, x))):
            return batch_of(x)
        shapes = {getattr(row, "shape", None) for row in x}
        return batch_of(x) if len(shapes) > 1 and any(map(is_pixels, x)) else None
    if not hasattr(x, "__array__") or len(getattr(x, "shape", (0,))) != 1:
        return None
    # Polars would give NumPy every text at the width of the longest.
    rows = np.array(x.to_list(), object) if str(getattr(x, "dtype", "")) == "String" else np.asarray(x)
    if rows.ndim != 1 or rows.dtype.kind not in "OTU":
        return None
    listing = rows.tolist()
    return batch_of(listing) if not listing or any(is_row(row) or is_pixels(row) for row in listing) else None


def batch_of(rows: Iterable[Any]) -> np.ndarray:
    return _vector(map(as_row, rows))


def as_row(value: Any) -> Any:
    if isinstance(value, str):
        return _as_text(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, Path):
        return value.absolute()  # the working directory may change before it is read
    if is_row(value):
        return _decoded(value)
    if np.ndim(value) if hasattr(value, "__array__") else False:
        return _as_pixels(np.array(value))
    if value is None or (isinstance(value, float | np.floating) and np.isnan(value)) or str(value) in ("<NA>", "NaT"):
        return _Fault("is missing. Fill it or drop the row")
    return _Fault(f"is of type {type(value).__name__}, neither a text nor an image. Convert it or drop the row")


def opened(batch: np.ndarray) -> np.ndarray:
    """With the contents of its files in place of their paths."""

    def content(path: Path) -> bytes | _Fault:
        try:
            return path.read_bytes()
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            return _Fault(f"is the file {str(path)!r}, which cannot be read: {cause}. Restore it or drop the row")

    return _vector(content(row) if isinstance(row, Path) else row for row in batch)


def faults(batch: np.ndarray, kind: Kind | None = None) -> dict[int, str]:
    """What is wrong with each row that is not of that kind, or of the batch's own, as the end of a sentence."""
    kind = kind or kind_of(batch)
    other = f"is {'an image' if kind == 'texts' else 'a text'}, but the other rows are {kind}. Use one kind"
    other += ", and give a file as a pathlib.Path" * (kind == "images")
    return {
        at: row.reason if isinstance(row, _Fault) else other
        for at, row in enumerate(batch)
        if isinstance(row, _Fault) or _kind(row) != kind
    }


def require_valid(batch: np.ndarray, ids: np.ndarray, name: str) -> None:
    if found := faults(batch):
        first = next(iter(found.values()))
        alike = ids[[at for at, reason in found.items() if reason == first]]
        raise InputError(f"{name}, in the rows with ids {listed(alike)}, {first}.")


def hashes(batch: np.ndarray) -> np.ndarray:
    def digest(row: Any) -> bytes:
        state = hashlib.sha256(b"text" if isinstance(row, str) else b"%d %d %d;" % _shape(row))
        state.update(_content(row))
        return state.digest()[:8]

    return np.frombuffer(b"".join(map(digest, batch)), "<u8").astype(np.uint64)


def size(batch: np.ndarray) -> int:
    """Roughly, in bytes."""
    return sum(row.size if isinstance(row, np.ndarray) else len(row) for row in batch)


def packed(batch: np.ndarray) -> dict[str, np.ndarray]:
    """As arrays of numbers: the rows' bytes end to end, where each row ends, and the shapes of images."""
    contents = list(map(_content, batch))
    arrays: dict[str, np.ndarray] = {
        "bytes": np.frombuffer(b"".join(contents), np.uint8),
        "ends": np.cumsum(list(map(len, contents)), dtype=np.int64),
    }
    if kind_of(batch) == "images":
        arrays["shapes"] = np.array(list(map(_shape, batch)), np.int64)
    return arrays


def unpacked(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    pieces = np.split(arrays["bytes"], arrays["ends"])[:-1]
    if "shapes" not in arrays:
        return _vector(piece.tobytes().decode() for piece in pieces)
    shapes = ([length for length in shape if length] for shape in arrays["shapes"].tolist())
    return _vector(
        piece.reshape(shape) if shape else piece.tobytes() for piece, shape in zip(pieces, shapes, strict=True)
    )


def blank(kind: Kind | None) -> np.ndarray:
    """A row that shows only its kind."""
    return _vector([] if kind is None else ["" if kind == "texts" else b""])


def _vector(rows: Iterable[Any]) -> np.ndarray:
    return np.fromiter(rows, object)


def _row_types() -> tuple[type, ...]:
    # Whoever holds a PIL image has imported Pillow already.
    picture = getattr(sys.modules.get("PIL.Image"), "Image", str)
    return str, bytes, bytearray, memoryview, Path, picture


def _kind(row: Any) -> Kind | None:
    return None if isinstance(row, _Fault) else "texts" if isinstance(row, str) else "images"


def _as_text(text: str) -> str | _Fault:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            half = ascii(text[error.start])
            return _Fault(f"holds the lone surrogate {half}, so it is not valid text. Decode its source again")
    # NumPy's own str() drops a final NUL, and an enum's gives its name.
    return str.__str__(text)


def _as_pixels(array: np.ndarray) -> np.ndarray | _Fault:
    if not is_pixels(array):
        return _Fault(
            f"is {array.dtype} of shape {array.shape}, but an image is uint8 of shape (height, width) or (height, "
            f"width, at most {_MOST_CHANNELS} channels). Convert it"
        )
    array = np.ascontiguousarray(array)
    array.flags.writeable = False
    return array


def _decoded(image: Any) -> np.ndarray | _Fault:
    if image.mode.startswith(("I", "F")):
        return _Fault(f"is an image of mode {image.mode!r}, with more than 8 bits a pixel. Scale it, or pass its file")
    from PIL import ImageOps

    try:
        image = ImageOps.exif_transpose(image)  # as its file would be read
        mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
        return _as_pixels(np.array(image.convert(mode)))
    except Exception as error:  # Pillow decodes only now, and its plug-ins report damage under many types
        return _Fault(f"is an image that cannot be decoded: {error}. Replace it or drop the row")


def _content(row: Any) -> Any:
    return row.encode() if isinstance(row, str) else row if isinstance(row, bytes) else row.reshape(-1).data


def _shape(image: Any) -> tuple[int, ...]:
    return _NO_SHAPE if isinstance(image, bytes) else (*image.shape, 0)[:3]
