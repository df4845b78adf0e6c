"""Reading the files in a model's folder. Nothing is ever unpickled."""

import contextlib
import dataclasses
import inspect
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxunlearn.core.errors import StorageError, UnsupportedError
from jaxunlearn.core.extras import require_extra
from jaxunlearn.core.limits import parsed

ADAPTER = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_MOST_BYTES = 2**27  # of any file but the weights


def read_config(folder: Path) -> dict[str, Any]:
    if (folder / ADAPTER).exists():
        raise UnsupportedError(
            f"{folder} has {ADAPTER}, so it holds an adapter where a whole model is needed. Merge it with PEFT's "
            "merge_and_unload, and save that model to a new folder."
        )
    return read_json(folder / CONFIG)


def contents(folder: Path, *names: str) -> dict[str, bytes]:
    """Of those that exist. A name with `*` stands for all that match it."""
    try:
        names = tuple(each for name in names for each in _matching(folder, name))
        # A broken link, as in a partly copied cache, is a lost file and not one that the model never had.
        found = [name for name in names if (folder / name).is_file() or (folder / name).is_symlink()]
        sizes = {name: (folder / name).stat().st_size for name in found}
        for name, size in sizes.items():
            if size > _MOST_BYTES:
                raise StorageError(
                    f"{folder / name} has {size:,} bytes, over the limit of {_MOST_BYTES:,}. Restore it."
                )
        return {name: (folder / name).read_bytes() for name in sizes}
    except OSError as error:
        raise StorageError(f"Cannot read the model in {folder}: {error}. Check its links and permissions.") from error


def _matching(folder: Path, name: str) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.glob(name)) if "*" in name else [name]


def read_json(path: Path) -> dict[str, Any]:
    if not (found := contents(path.parent, path.name)):
        raise StorageError(f"{path} is missing. Pass a model in Hugging Face's format.")
    return decoded(path, found[path.name])


def decoded(name: Path | str, content: bytes, kind: type = dict) -> Any:
    """The JSON object, or list, that the file of this name holds."""
    try:
        if isinstance(value := parsed(content), kind):
            return value
        raise ValueError(f"it is not a JSON {'object' if kind is dict else kind.__name__}")
    except ValueError as error:
        raise StorageError(f"{name} is damaged: {error}. Restore it, or download the model again.") from error


def weight_files(folder: Path) -> list[str]:
    if (folder / ADAPTER).exists():
        return [ADAPTER_WEIGHTS]
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    shards = read_json(folder / INDEX).get("weight_map")
    names = list(shards.values()) if isinstance(shards, dict) else []
    if not names or not all(isinstance(name, str) and re.fullmatch(r"[\w.-]+\.safetensors", name) for name in names):
        raise StorageError(f"{folder / INDEX} does not map weights to safetensors files beside it. Restore it.")
    return sorted(set(names))


@dataclasses.dataclass(frozen=True)
class Unread:
    """An array in an open file, which `np.asarray` reads."""

    file: Any
    name: str

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.file.get_tensor(self.name), dtype)


@contextlib.contextmanager
def opened_weights(folder: Path) -> Iterator[dict[str, Unread]]:
    """The checkpoint's arrays by name, or the adapter's."""
    safetensors, names = require_extra("safetensors", "pretrained"), weight_files(folder)
    if names == [WEIGHTS] and not os.path.lexists(folder / WEIGHTS):
        raise StorageError(
            f"{folder} has no {WEIGHTS}. Weights in pytorch_model.bin are a pickle, which can run code, so they are "
            "never read. If you trust them, convert them in transformers: from_pretrained, then save_pretrained."
        )
    if names == [ADAPTER_WEIGHTS] and not os.path.lexists(folder / ADAPTER_WEIGHTS):
        raise StorageError(
            f"{folder} has no {ADAPTER_WEIGHTS}. Weights in adapter_model.bin are a pickle, which can run code, so "
            "they are never read. If you trust them, convert them in PEFT: from_pretrained, then save_pretrained."
        )
    # A mapped file would stay in memory beside the arrays that were read from it.
    options = {"backend": "pread"} if "backend" in inspect.signature(safetensors.safe_open).parameters else {}
    try:
        with contextlib.ExitStack() as stack:
            shards = [stack.enter_context(safetensors.safe_open(folder / name, "numpy", **options)) for name in names]
            holders = {key: shard for shard in shards for key in shard.keys()}  # noqa: SIM118 (not a dict)
            for key, shard in holders.items():
                if re.fullmatch(r"F[468](_.*)?", kind := shard.get_slice(key).get_dtype()):
                    raise UnsupportedError(
                        f"{key} is stored as float{kind[1]} ({kind}), so the model is quantised and cannot be trained. "
                        "Use its original, in 16 or 32 bits."
                    )
            yield {key: Unread(shard, key) for key, shard in holders.items()}
    except (OSError, safetensors.SafetensorError) as error:
        raise StorageError(
            f"The weights in {folder} cannot be read: {error}. Restore them, or download the model again."
        ) from error
