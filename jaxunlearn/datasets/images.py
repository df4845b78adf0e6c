"""What every image reader returns, and the checks on the way there."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.limits import MOST_WIDTH, require_memory

File: TypeAlias = str | os.PathLike[str]

MOST_BYTES = 2**32
_MOST_ROWS = 20_000_000
_REMEDY = "Give ju.Dataset a memory map or a streaming source instead."
_CHANNELS = (1, 2, 3, 4)


def local_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or "://" in str(value):
        raise InputError(f"{name} must be a path on this machine, not {value!r:.80}.")
    return Path(os.path.expanduser(value))  # noqa: PTH111 (pathlib raises on an unknown ~name)


def require_fits(source: object, size: int, rows: int = 0) -> None:
    """For what will be held in memory."""
    require_within(source, size)
    if rows > _MOST_ROWS:
        raise InputError(f"{source} has {rows:,} rows, over the limit of {_MOST_ROWS:,}. {_REMEDY}")
    require_memory(str(source), size, _REMEDY)


def require_within(source: object, size: int) -> None:
    if size > MOST_BYTES:
        raise InputError(f"{source} unpacks to {size:,} bytes, over the limit of {MOST_BYTES:,}. {_REMEDY}")


def stacked(source: object, images: Iterable[np.ndarray], count: int) -> np.ndarray:
    """One array of `count` HWC images. Grey ones among colour ones are repeated over the channels."""
    stack = np.zeros((0, 0, 0, 0), np.uint8)
    for row, image in enumerate(images):
        if image.dtype != np.uint8:
            raise InputError(f"{source}: row {row} has {image.dtype} pixels. Save the images with 8 bits a channel.")
        if row == 0:
            require_fits(source, count * image.size)
            stack = np.empty((count, *image.shape), np.uint8)
        channels = {image.shape[-1], stack.shape[-1]}
        if image.shape[:-1] != stack.shape[1:-1] or (len(channels) > 1 and channels != {1, 3}):
            raise InputError(
                f"{source}: row {row} has shape {image.shape}, but the rows before it have {stack.shape[1:]}. "
                "Give all the images one size and mode."
            )
        if image.shape[-1] > stack.shape[-1]:
            require_fits(source, count * image.size)
            stack = stack.repeat(3, axis=-1)
        stack[row] = image
    return stack


def image_dataset(source: object, x: np.ndarray, y: np.ndarray, *, ids: Any = None, subjects: Any = None) -> Dataset:
    require_fits(source, 0, len(x) if x.ndim else 0)
    try:
        return Dataset(_pixels(x), _labels(y, len(x)), ids=ids, subjects=subjects)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


def _pixels(x: np.ndarray) -> np.ndarray:
    if not x.size:
        raise InputError("it holds no images.")
    if x.ndim not in (3, 4) or (x.ndim == 4 and x.shape[-1] not in _CHANNELS):
        advice = "Use x.transpose(0, 2, 3, 1)." if x.ndim == 4 and x.shape[1] in _CHANNELS else "Reshape them."
        raise InputError(
            f"the images have shape {x.shape}, not (rows, height, width) or that with 1 to 4 channels last. {advice}"
        )
    if x.dtype != np.uint8 and (x.dtype.kind not in "iu" or x.min() < 0 or x.max() > 255):
        raise InputError(
            f"the pixels are {x.dtype}, not integers from 0 to 255. Save them as uint8, or pass them to ju.Dataset."
        )
    return np.ascontiguousarray(x if x.ndim == 4 else x[..., None], np.uint8)


def _labels(y: np.ndarray, count: int) -> np.ndarray:
    if y.shape not in ((count,), (count, 1)):
        raise InputError(
            f"{count:,} images need one label each, but the labels have shape {y.shape}. "
            "Check that they belong together, and that the labels are not one-hot."
        )
    y = y.ravel()
    if y.dtype.kind == "U":
        return y
    if y.dtype.kind not in "biuf":
        raise InputError(f"the labels are {y.dtype}. Save them as whole numbers or text.")
    with np.errstate(invalid="ignore"):
        whole = y.astype(np.int64)
    if len(odd := np.flatnonzero((whole != y) | (whole < 0))):
        raise InputError(f"row {odd[0]} has the label {listed(y[odd[:1]])}. Number the classes 0, 1, 2 and so on.")
    if (largest := whole.max()) >= MOST_WIDTH:
        raise InputError(
            f"row {whole.argmax()} has the label {largest:,}, over the limit of {MOST_WIDTH - 1:,}. "
            "Number the classes 0, 1, 2 and so on, or save the labels as text."
        )
    return whole
