"""Language models in Hugging Face's format, read and written without PyTorch."""

import contextlib
import dataclasses
import json
import os
import shutil
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxunlearn.checkpoint.atomic import folder_at
from jaxunlearn.checkpoint.staging import is_staging, publish_folder
from jaxunlearn.core.errors import InputError, StorageError, listed, require_choice
from jaxunlearn.core.extras import require_extra
from jaxunlearn.core.guarantee import Guarantee
from jaxunlearn.core.history import FAILURES, History, stamped
from jaxunlearn.core.models.losses import cross_entropy
from jaxunlearn.lm.hub import folder as hub, generation_settings, tokenizer as tokenizers, weights
from jaxunlearn.lm.hub.download import located
from jaxunlearn.lm.hub.folder import CONFIG, GENERATION, GUARANTEE, WEIGHTS
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.transformer.decoder import abstract


def load(
    name_or_folder: str | os.PathLike[str], *, dtype: Any = None, revision: str | None = None, mesh: Mesh | None = None
) -> LanguageModel:
    """A GPT-2, GPT-Neo, OPT or Llama model with its tokenizer, from a folder or by its name on the Hugging Face Hub.

    Args:
        dtype: Of the weights, however they are stored: float32 by default, or bfloat16.
        revision: A branch, tag or commit on the Hub; by default the main branch.
        mesh: Split each weight over these devices as it is read, so that none holds them all. Give `unlearn` the same.
    """
    dtype, folder = _weight_type(dtype), located(name_or_folder, revision)
    config, settings = hub.read_config(folder), hub.read_json(folder / CONFIG)
    documents = hub.contents(folder, CONFIG, GENERATION)
    generation = generation_settings.read(hub.read_json(folder / GENERATION) if GENERATION in documents else settings)
    tokenizer = tokenizers.read(hub.contents(folder, *tokenizers.FILES), settings, generation.ends)
    return stamped(
        LanguageModel(
            params=hub.read_weights(folder, config, dtype, mesh),
            state={},
            loss=cross_entropy,
            forward=abstract(config)[0],
            history=_read_history(folder / GUARANTEE),
            config=config,
            tokenizer=tokenizer,
            documents=tuple(documents.items()),
            generation=generation,
        )
    )


def save(model: LanguageModel, folder: str | os.PathLike[str]) -> None:
    """Write the model to a new or empty folder, which `load` and transformers both read. All is written, or nothing.

    The weights keep the type that they have in memory: rounding them to that of the original files could undo
    a small update.
    """
    if not isinstance(model, LanguageModel):
        raise InputError(f"ju.lm.save takes a language model, not {type(model).__name__}. Of a Result, pass .model.")
    target = require_new(folder)
    try:
        # Without its config a folder is no model, so that goes last.
        with publish_folder(target, last=[CONFIG]) as draft:
            _write(model, draft)
    except (OSError, require_extra("safetensors", "lm").SafetensorError) as error:
        raise StorageError(f"Cannot save to {target}: {error}. Check its permissions and free space.") from error


def require_new(folder: str | os.PathLike[str]) -> Path:
    """The folder, if `save` may write there. That of any model is refused, as it is not empty."""
    target = folder_at(folder)
    require_extra("huggingface_hub", "lm")
    if target.is_relative_to(folder_at(require_extra("huggingface_hub.constants", "lm").HF_HUB_CACHE)):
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


def _weight_type(dtype: Any) -> np.dtype:
    with contextlib.suppress(TypeError):
        if (found := jnp.dtype("float32" if dtype is None else dtype)).name in ("float32", "bfloat16"):
            return found
    raise InputError(f"dtype must be 'float32' or 'bfloat16', not {dtype!r}.")


def _read_history(path: Path) -> History:
    if not os.path.lexists(path):
        return History()
    try:
        entry = hub.read_json(path)
        if (failure := entry.get("failure")) is not None:
            require_choice("failure", failure, FAILURES)
        guarantee = None if failure and entry["guarantee"] is None else Guarantee(**entry["guarantee"])
        return History(guarantee=guarantee, failure=failure)
    except (KeyError, TypeError, InputError) as error:
        raise StorageError(f"{path} holds no valid guarantee ({error}). Restore it, or upgrade jaxunlearn.") from error


def _write(model: LanguageModel, folder: Path) -> None:
    documents = dict(model.documents)
    settings = json.loads(documents.pop(CONFIG))
    # transformers rounds to the type named here, under the name that its release knows.
    widest = max((leaf.dtype for leaf in jax.tree.leaves(model.params)), key=lambda dtype: dtype.itemsize)
    written = {CONFIG: settings | {"dtype": widest.name, "torch_dtype": widest.name}}
    if GENERATION not in documents:
        names = generation_settings.NAMES
        written[GENERATION] = {name: settings[name] for name in names if settings.get(name) is not None}
    guarantee, failure = model.guarantee, model.history.failure
    if guarantee is not None or failure is not None:
        written[GUARANTEE] = {"guarantee": guarantee and dataclasses.asdict(guarantee), "failure": failure}
    documents |= {name: json.dumps(value, indent=2).encode() + b"\n" for name, value in written.items()}
    for name, content in (*documents.items(), *model.tokenizer.files):
        (folder / name).write_bytes(content)
    values = weights.to_checkpoint(model.config, model.params)
    require_extra("safetensors", "lm")
    require_extra("safetensors.numpy", "lm").save_file(values, folder / WEIGHTS, metadata={"format": "pt"})
    shutil.copymode(folder / CONFIG, folder / WEIGHTS)  # safetensors ignores the umask
