"""The pretrained encoder that a store depends on. It stays outside the store, so its every byte is checked on use."""

import hashlib
import os
import sys
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from jaxunlearn.checkpoint.atomic import folder_at
from jaxunlearn.core.errors import InputError, StorageError, UnlearningError
from jaxunlearn.pretrained.encoder import Encoder, checkpoint_folder, load
from jaxunlearn.pretrained.text.backbone import TextBackbone
from jaxunlearn.store.settings import Pin

_FEW_TEXTS = 200


def pin(name_or_folder: Any) -> Pin:
    if not isinstance(name_or_folder, str | os.PathLike):
        raise InputError(
            f"encoder must be a name on the Hugging Face Hub or a folder, not {type(name_or_folder).__name__}, since "
            "later commands have to find it again."
        )
    folder = checkpoint_folder(name_or_folder, None)
    encoder, digest = _loaded(folder, _state(folder))
    if not isinstance(encoder.backbone, TextBackbone):
        raise InputError(f"{name_or_folder} is an encoder of images. Choose one of texts.")
    if folder_at(name_or_folder).is_dir():
        return Pin(str(folder.absolute()), None, digest, encoder.width)
    # In the Hub's cache, a folder is named after its commit.
    return Pin(str(name_or_folder), folder.name, digest, encoder.width)


def embedded(texts: list[str], pinned: Pin) -> np.ndarray:
    try:
        folder = checkpoint_folder(pinned.name, pinned.revision)
        encoder, digest = _loaded(folder, _state(folder))
    except UnlearningError as error:
        raise StorageError(f"The store needs its encoder {pinned.name}, which cannot be loaded. {error}") from error
    if digest != pinned.digest:
        raise StorageError(
            f"The encoder {pinned.name} has changed since the store was fitted, so its features would not be those "
            f"that the model knows. Restore its files in {folder}. Erasures do not need it."
        )
    return encoder.embed(texts, progress=len(texts) > _FEW_TEXTS and sys.stderr is not None and sys.stderr.isatty())


def _state(folder: Path) -> tuple[Any, ...]:
    """What changes when any of its files does."""
    found = ((path, path.stat()) for path in sorted(folder.rglob("*")) if path.is_file())
    return tuple((path, each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for path, each in found)


@lru_cache(1)
def _loaded(folder: Path, state: tuple[Any, ...]) -> tuple[Encoder, str]:
    """With a hash of what was loaded: the weights, the tokenizer and the settings."""
    settings, arrays = (encoder := load(folder)).export()
    names = {f"file.{at}": name for at, name in enumerate(settings["files"])}
    digests = (f"{names.get(name, name)} {hashlib.sha256(each.tobytes()).hexdigest()}" for name, each in arrays.items())
    return encoder, hashlib.sha256("\n".join(sorted(digests)).encode()).hexdigest()
