"""Writing a model's folder: all of it, or nothing."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxunlearn.checkpoint.atomic import folder_at
from jaxunlearn.checkpoint.staging import is_staging, publish_folder
from jaxunlearn.core.errors import StorageError, listed
from jaxunlearn.core.extras import require_extra
from jaxunlearn.hub.folder import CONFIG, WEIGHTS


def write_folder(
    folder: str | os.PathLike[str],
    documents: Mapping[str, Any],
    arrays: Mapping[str, np.ndarray],
    *,
    config: str = CONFIG,
    weights: str = WEIGHTS,
) -> None:
    """Write to a new or empty folder.

    Args:
        documents: Each file's bytes, or the value that it holds as JSON.
        config: The document without which the folder is no model, and which therefore goes last.
        weights: The file for the arrays.
    """
    target, safetensors = require_new(folder), require_extra("safetensors", "pretrained")
    save_file = require_extra("safetensors.numpy", "pretrained").save_file
    try:
        with publish_folder(target, last=[config]) as draft:
            for name, value in documents.items():
                content = value if isinstance(value, bytes) else json.dumps(value, indent=2).encode() + b"\n"
                (draft / name).write_bytes(content)
            # safetensors would write a transposed view's memory as it lies.
            contiguous = {name: np.asarray(value, order="C") for name, value in arrays.items()}
            save_file(contiguous, draft / weights, metadata={"format": "pt"})
            shutil.copymode(draft / config, draft / weights)  # safetensors ignores the umask
    except (OSError, safetensors.SafetensorError) as error:
        raise StorageError(f"Cannot save to {target}: {error}. Check its permissions and free space.") from error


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
