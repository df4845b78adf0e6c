"""Language models in Hugging Face's format, read and written without PyTorch."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxunlearn.core.errors import InputError
from jaxunlearn.core.extras import require_extra
from jaxunlearn.core.history import stamped
from jaxunlearn.core.models.losses import cross_entropy
from jaxunlearn.hub.download import located
from jaxunlearn.hub.folder import CONFIG, contents, opened_weights, read_config, read_json
from jaxunlearn.hub.history import GUARANTEE, history_documents, read_history
from jaxunlearn.hub.writing import write_folder
from jaxunlearn.lm.hub import config as configs, generation_settings, tokenizer as tokenizers, weights
from jaxunlearn.lm.lora.adding import merged
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.transformer.decoder import abstract

GENERATION = "generation_config.json"


def load(
    name_or_folder: str | os.PathLike[str], *, dtype: Any = None, revision: str | None = None, mesh: Mesh | None = None
) -> LanguageModel:
    """A causal language model with its tokenizer, from a folder or by its name on the Hugging Face Hub.

    Args:
        dtype: Of the weights, however they are stored: float32 by default, or bfloat16.
        revision: A branch, tag or commit on the Hub; by default the main branch.
        mesh: Split each weight over these devices as it is read, so that none holds them all. Give `unlearn` the same.
    """
    dtype = _weight_type(dtype)
    require_extra("safetensors", "lm")
    folder = located(name_or_folder, revision, [GENERATION, GUARANTEE, *tokenizers.FILES], _needed)
    config = configs.read(settings := read_config(folder))
    documents = contents(folder, CONFIG, GENERATION)
    generation = generation_settings.read(read_json(folder / GENERATION) if GENERATION in documents else settings)
    tokenizer = tokenizers.read(contents(folder, *tokenizers.FILES), settings, generation.ends)
    with opened_weights(folder) as arrays:
        params = weights.from_checkpoint(config, arrays, dtype, mesh)
    return stamped(
        LanguageModel(
            params=params,
            state={},
            loss=cross_entropy,
            forward=abstract(config)[0],
            history=read_history(folder),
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
    model = merged(model)
    write_folder(folder, _documents(model), weights.to_checkpoint(model.config, model.params))


def _needed(folder: Path) -> list[str]:
    configs.read(read_config(folder))
    vocabulary = [] if tokenizers.is_whole(contents(folder, *tokenizers.FILES)) else ["tokenizer.json"]
    return [*vocabulary, "tokenizer_config.json"]


def _weight_type(dtype: Any) -> np.dtype:
    with contextlib.suppress(TypeError):
        if (found := jnp.dtype("float32" if dtype is None else dtype)).name in ("float32", "bfloat16"):
            return found
    raise InputError(f"dtype must be 'float32' or 'bfloat16', not {dtype!r}.")


def _documents(model: LanguageModel) -> dict[str, Any]:
    documents = dict(model.documents)
    settings = json.loads(documents.pop(CONFIG))
    # transformers rounds to the type named here, under the name that its release knows.
    widest = max((leaf.dtype for leaf in jax.tree.leaves(model.params)), key=lambda dtype: dtype.itemsize)
    written = {CONFIG: settings | {"dtype": widest.name, "torch_dtype": widest.name}}
    if GENERATION not in documents:
        names = generation_settings.NAMES
        written[GENERATION] = {name: settings[name] for name in names if settings.get(name) is not None}
    return documents | written | history_documents(model) | dict(model.tokenizer.files)
