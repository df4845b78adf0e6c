"""Encoded images in a Parquet file, as Hugging Face data sets store them."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.extras import require_extra
from jaxunlearn.core.text import suggestion
from jaxunlearn.datasets.images import File, image_dataset, local_path, require_fits, require_within, stacked

# Listed, because Pillow hands some other formats to outside programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP")
_MODES = {"1": "L", "P": "RGB", "CMYK": "RGB", "YCbCr": "RGB"}
_BATCH_ROWS, _BATCH_BYTES = 1024, 2**27
_MOST_CHARACTERS = 1024


def read_parquet(
    path: File, *, x: str | None = None, y: str = "label", ids: str | None = None, subjects: str | None = None
) -> Dataset:
    """The columns of those names in a Parquet file. Needs the `parquet` extra.

    Args:
        x: A column of image files, as bytes or as structs with a `bytes` field; by default the only such column.
        ids: Without it, a row's id is its position.
    """
    path = local_path("path", path)
    arrow, parquet = require_extra("pyarrow", "parquet"), require_extra("pyarrow.parquet", "parquet")
    try:
        with path.open("rb") as handle:
            file = parquet.ParquetFile(handle, page_checksum_verification=True)
            names = file.schema_arrow.names
            for name in (x, y, ids, subjects):
                if name is not None and name not in names:
                    raise InputError(f"{path} has no column {name!r}. {suggestion(name, names)}")
            x = _image_column(arrow, file.schema_arrow, path, x)
            require_fits(path, 0, file.metadata.num_rows)
            labels = _values(file, path, y)
            keys = {key: _values(file, path, name) for key, name in {"ids": ids, "subjects": subjects}.items() if name}
            images = stacked(path, _decoded(file, path, x), file.metadata.num_rows)
    except (OSError, UnicodeDecodeError, arrow.ArrowException) as error:
        if isinstance(error, OSError) and error.filename:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        raise InputError(f"{path} is not a whole Parquet file ({error}). Fetch or write it again.") from error
    return image_dataset(path, images, labels, **keys)


def _image_column(arrow: Any, schema: Any, path: Path, name: str | None) -> str:
    def holds_bytes(kind: Any) -> bool:
        if arrow.types.is_struct(kind):
            return any(field.name == "bytes" and holds_bytes(field.type) for field in kind)
        return kind in (arrow.binary(), arrow.large_binary(), arrow.binary_view())

    found = [field.name for field in schema if holds_bytes(field.type) and name in (None, field.name)]
    if len(found) > 1:
        raise InputError(f"{path} has more than one column of images: {listed(found)}. Name one with x.")
    if not found:
        raise InputError(
            f"{path} has no image files in {listed([name] if name else schema.names, 15)}. "
            "Store each as bytes, or as a struct with a 'bytes' field."
        )
    return found[0]


def _cells(file: Any, path: Path, leaf: str) -> Iterator[Any]:
    """A column's values, a few at a time: one that is stored once can be repeated in every row."""
    groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
    chunks = (group.column(at) for group in groups for at in range(group.num_columns))
    sizes = [chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema == leaf]
    require_fits(path, sum(sizes))
    # No value is larger than the chunk that holds it.
    rows = int(np.clip(_BATCH_BYTES // max([1, *sizes]), 1, _BATCH_ROWS))
    for batch in file.iter_batches(rows, columns=[leaf], use_threads=False):
        yield from (cell.as_py() for cell in batch.column(0))


def _values(file: Any, path: Path, name: str) -> np.ndarray:
    if (kind := file.schema_arrow.field(name).type).num_fields:
        raise InputError(f"{path} holds {kind} in {name!r}. Give each row one number or text.")
    values, longest = [], 0
    for row, value in enumerate(_cells(file, path, name)):
        if not isinstance(value, int | float | str):
            raise InputError(f"{path}: row {row} has {value!r:.40} as its {name!r}. Give it one number or text.")
        if isinstance(value, str) and len(value) > longest:
            if (longest := len(value)) > _MOST_CHARACTERS:
                raise InputError(
                    f"{path}: row {row} has {longest:,} characters as its {name!r}, over the limit of "
                    f"{_MOST_CHARACTERS:,}. Name another column."
                )
            require_fits(path, 4 * longest * file.metadata.num_rows)  # NumPy gives each the room of the longest
        values.append(value)
    return np.array(values)


def _decoded(file: Any, path: Path, name: str) -> Iterator[np.ndarray]:
    require_extra("PIL", "parquet")
    from PIL import Image

    leaf = f"{name}.bytes" if file.schema_arrow.field(name).type.num_fields else name
    encoded = largest = 0
    for row, cell in enumerate(_cells(file, path, leaf)):
        content = cell["bytes"] if isinstance(cell, dict) else cell
        if content is None:
            raise InputError(f"{path}: row {row} has no image bytes. Embed each image; paths are not followed.")
        require_within(path, encoded := encoded + len(content))
        try:
            with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
                # Only the header has been read so far.
                if (size := image.width * image.height * len(image.getbands())) > largest:
                    require_fits(path, (largest := size) * file.metadata.num_rows)
                pixels = np.asarray(image.convert(_MODES[image.mode]) if image.mode in _MODES else image)
        except InputError:
            raise
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            cause = f"it is not one of {', '.join(_FORMATS)}" if type(error) is Image.UnidentifiedImageError else error
            raise InputError(f"{path}: cannot decode the image in row {row}: {cause}. Replace or drop it.") from error
        yield np.atleast_3d(pixels)
