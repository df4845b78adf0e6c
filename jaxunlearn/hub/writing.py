"""Writing a model's folder: all of it, or nothing."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxunlearn.checkpoint.atomic import folder_at
from jaxunlearn.checkpoint.staging import is_staging, publish_folder
from jaxunlearn.core.errors import StorageError, listed
from jaxunlearn.core.extras import require_extra
from jaxunlearn.hub.folder import ADAPTER, ADAPTER_WEIGHTS, CONFIG, WEIGHTS

_TYPES = {"float64": "F64", "float32": "F32", "bfloat16": "BF16", "float16": "F16", "int32": "I32", "int16": "I16"}


def write_folder(folder: str | os.PathLike[str], documents: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """Write a model, or an adapter, to a new or empty folder.

    Args:
        documents: Each file's bytes, or the value that it holds as JSON.
        arrays: They may be `Deferred`.
    """
    # Without its settings the folder is no model, so those go last.
    config, weights = (ADAPTER, ADAPTER_WEIGHTS) if ADAPTER in documents else (CONFIG, WEIGHTS)
    write_files(folder, documents, {weights: arrays}, last=config)


def write_files(
    folder: str | os.PathLike[str], documents: Mapping[str, Any], arrays: Mapping[str, Mapping[str, Any]], *, last: str
) -> None:
    """The same with the arrays of each of several files. A name may begin with a subfolder."""
    target = require_new(folder)
    try:
        with publish_folder(target, last=[last]) as draft:
            for name in (*documents, *arrays):
                (draft / name).parent.mkdir(exist_ok=True)
            for name, value in documents.items():
                content = value if isinstance(value, bytes) else json.dumps(value, indent=2).encode() + b"\n"
                (draft / name).parent.mkdir(exist_ok=True)
                (draft / name).write_bytes(content)
            for name, own in arrays.items():
                _write_arrays(draft / name, own)
    except OSError as error:
        raise StorageError(f"Cannot save to {target}: {error}. Check its permissions and free space.") from error


def _write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """As safetensors, one array at a time. That library's writer needs them all in memory at once."""
    names, end = sorted(arrays, key=lambda name: (-arrays[name].dtype.itemsize, name)), 0  # keeps each aligned
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    for name in names:
        shape, dtype = arrays[name].shape, arrays[name].dtype
        start, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": _TYPES[dtype.name], "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in names:
            file.write(np.asarray(arrays[name], arrays[name].dtype).reshape(-1).view(np.uint8).data)


def require_new(folder: str | os.PathLike[str]) -> Path:
    """The folder, if a model may be written there. That of any model is refused, as it is not empty."""
    target = folder_at(folder)
    require_extra("huggingface_hub", "pretrained")
    if target.is_relative_to(folder_at(require_extra("huggingface_hub.constants", "pretrained").HF_HUB_CACHE)):
        raise StorageError(f"{target} is in the Hugging Face cache, which holds the originals. Choose another folder.")
    try:
        names = sorted(path.name for path in target.iterdir() if not is_staging(path))
    except FileNotFoundError:
        return target
    except OSError as error:
        raise StorageError(f"Cannot save to {target}: {error}. Choose a new or empty folder.") from error
    if names:
        raise StorageError(f"{target} holds {listed(names)}, and is never overwritten. Choose a new or empty folder.")
    return target
