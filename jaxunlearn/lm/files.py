"""Language models in Hugging Face's format, read and written without PyTorch."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxunlearn.checkpoint.atomic import folder_at
from jaxunlearn.core.errors import InputError, StorageError, UnsupportedError, require_choice
from jaxunlearn.core.extras import require_extra
from jaxunlearn.core.history import inherited_guarantee
from jaxunlearn.core.models.losses import cross_entropy
from jaxunlearn.core.models.model import PyTree
from jaxunlearn.hub.adapter import BASE, read_settings
from jaxunlearn.hub.download import located
from jaxunlearn.hub.folder import ADAPTER, CONFIG, INDEX, WEIGHTS, contents, decoded, opened_weights, read_config
from jaxunlearn.hub.history import GUARANTEE, history_documents, with_saved_history
from jaxunlearn.hub.tokenizer_files import standing_alone
from jaxunlearn.hub.writing import require_new, write_folder
from jaxunlearn.lm.ensemble import folder as ensembles
from jaxunlearn.lm.ensemble.model import Routed
from jaxunlearn.lm.hub import config as configs, generation_settings, tokenizer as tokenizers, weights
from jaxunlearn.lm.hub.origin import Origin, fingerprint, named_weights
from jaxunlearn.lm.lora import folder as adapters
from jaxunlearn.lm.lora.adding import has_adapter, merged_weights
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.transformer.decoder import abstract

GENERATION, _TOKENIZER = "generation_config.json", "tokenizer_config.json"
_SMALL_FILES = (GENERATION, GUARANTEE, *tokenizers.FILES)


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: Any = None,
    revision: str | None = None,
    mesh: Mesh | None = None,
    base: str | os.PathLike[str] | LanguageModel | None = None,
) -> LanguageModel:
    """A language model with its tokenizer, or a PEFT LoRA adapter on its base, from a folder or by its name on the Hub.

    Args:
        dtype: Of the weights, however they are stored: float32 by default, or bfloat16.
        revision: A branch, tag or commit on the Hub; by default the main branch.
        mesh: Split each weight over these devices as it is read, so that none holds them all. Give `unlearn` the same.
        base: For an adapter, in place of the base that it names: a folder, a name, or a loaded model to share.
    """
    if isinstance(base, LanguageModel) and (dtype is not None or mesh is not None):
        raise InputError("The base is already loaded, and keeps its type and its devices. Leave dtype and mesh out.")
    dtype = _weight_type(dtype)
    require_extra("safetensors", "lm")
    folder = located(name_or_folder, revision, _SMALL_FILES, _needed)
    if (folder / ensembles.ROUTER).exists():
        router = ensembles.read_router(folder)
        shared = _base(ensembles.subfolders(folder, router)[0], base, dtype, mesh)
        return ensembles.opened(_as_tuned(shared, folder), folder, router)
    if (folder / ADAPTER).exists():
        return adapters.opened(_as_tuned(_base(folder, base, dtype, mesh), folder), folder)
    if base is not None:
        raise InputError(f"{folder} has no {ADAPTER}, so it is a whole model and has no base. Leave base out.")
    return _whole(name_or_folder, revision, folder, dtype, mesh)


def save(model: LanguageModel, folder: str | os.PathLike[str], *, merge: bool | None = None) -> None:
    """Write the model to a new or empty folder, which `load` and transformers both read. All is written, or nothing.

    No weight is rounded, since that could undo a small update: each keeps the type that it has in memory, and one that
    an adapter is merged into is float32. A SISA ensemble is written as its router and a subfolder for each adapter.

    Args:
        merge: Whether an adapter is added into the weights, or written alone for PEFT. By default it is written alone,
            unless it may be hiding what its base still knows, as after any request that was not exact, or its base is
            not a checkpoint that `load` can find again.
    """
    if not isinstance(joined := getattr(model, "joined", model), LanguageModel):
        raise InputError(f"ju.lm.save takes a language model, not {type(model).__name__}. Of a Result, pass .model.")
    require_choice("merge", merge, (None, True, False))
    if merge is False and not has_adapter(model):
        raise InputError("merge=False writes an adapter alone, but this model has none. Leave merge out.")
    require_new(folder)
    if isinstance(joined, Routed):
        if merge:
            raise UnsupportedError(
                "An ensemble's adapters cannot be merged into one model, since each prompt is answered by one of "
                "them alone. Leave merge out, and they are written with their router."
            )
        ensembles.write(joined, model, folder, _beside_adapters(joined))
        return
    if merge is False or (merge is None and _stands_alone(model)):
        documents, arrays = adapters.written(model)
        write_folder(folder, _beside_adapters(model) | documents, arrays)
        return
    params = merged_weights(model)
    documents = _text_documents(model) | history_documents(model, named_weights(model.config, params))
    write_folder(folder, documents | {CONFIG: _config(model, params)}, weights.layout(model.config).deferred(params))


def _whole(name_or_folder: Any, revision: str | None, folder: Path, dtype: Any, mesh: Mesh | None) -> LanguageModel:
    config = configs.read(read_config(folder))
    text = _text_settings(contents(folder, CONFIG, GENERATION), contents(folder, *tokenizers.FILES))
    with opened_weights(folder) as arrays:
        params = weights.from_checkpoint(config, arrays, dtype, mesh)
    name = str(folder) if folder_at(name_or_folder).is_dir() else name_or_folder
    model = LanguageModel(
        params=params,
        state={},
        loss=cross_entropy,
        forward=abstract(config)[0],
        config=config,
        origin=Origin(name, revision, fingerprint(config, params)),
        **text,
    )
    return with_saved_history(model, folder, named_weights(config, params))


def _text_settings(documents: Mapping[str, bytes], files: Mapping[str, bytes]) -> dict[str, Any]:
    """The fields of a model that come from its settings files and its tokenizer's."""
    settings = decoded(CONFIG, documents[CONFIG])
    own = decoded(GENERATION, documents[GENERATION]) if GENERATION in documents else settings
    generation = generation_settings.read(own)
    tokenizer = tokenizers.read(files, settings, generation.ends)
    return {"documents": tuple(documents.items()), "generation": generation, "tokenizer": tokenizer}


def _base(folder: Path, given: Any, dtype: Any, mesh: Mesh | None) -> LanguageModel:
    settings = read_settings(folder, adapters.TASK)
    if isinstance(given, LanguageModel):
        if has_adapter(given):
            raise InputError("base already has an adapter. Pass the model that has none.")
        return given
    if given is not None:
        return _whole(given, None, located(given, None, _SMALL_FILES, _needed), dtype, mesh)
    if any((folder / name).exists() for name in (WEIGHTS, INDEX)):
        raise UnsupportedError(
            f"{folder} holds both an adapter and a whole model, which may be its base or have it merged in. Move "
            "one of them to a folder of its own."
        )
    name, revision = settings["base_model_name_or_path"], settings["revision"]
    if not name or not isinstance(name, str):
        raise StorageError(f"{folder / ADAPTER} names no base. Pass base= the model that the adapter was trained on.")
    try:
        # PEFT ignores the revision of a folder.
        revision = None if folder_at(name).is_dir() else revision
        found = located(name, revision, _SMALL_FILES, _needed)
    except (InputError, StorageError) as error:
        raise StorageError(f"The adapter's base, {name!r}, was not found: pass base= where it is. {error}") from error
    return _whole(name, revision, found, dtype, mesh)


def _as_tuned(base: LanguageModel, folder: Path) -> LanguageModel:
    """With any tokenizer, chat template and generation settings that were saved beside the adapter."""
    files = contents(folder, *tokenizers.FILES)
    if not tokenizers.is_whole(files):
        # A template in a file of the base would come before one in these settings.
        has_template = decoded(folder / _TOKENIZER, files.get(_TOKENIZER, b"{}")).get("chat_template")
        files = {
            name: own for name, own in base.tokenizer.files if not (has_template and name.endswith(".jinja"))
        } | files
    return base.replace(**_text_settings(dict(base.documents) | contents(folder, GENERATION), files))


def _needed(folder: Path) -> list[str]:
    if (folder / ADAPTER).exists():
        read_settings(folder, adapters.TASK)
        return [BASE, GUARANTEE, "tokenizer.json", _TOKENIZER]
    configs.read(read_config(folder))
    vocabulary = [] if tokenizers.is_whole(contents(folder, *tokenizers.FILES)) else ["tokenizer.json"]
    return [*vocabulary, _TOKENIZER]


def _stands_alone(model: LanguageModel) -> bool:
    """Whether it has an adapter that can be loaded again, and without which nothing forgotten would come back."""
    if not has_adapter(model) or model.history.failure or (model.origin and model.origin.suppressed):
        return False
    guarantee = inherited_guarantee(model)
    return (guarantee is None or guarantee.kind == "exact") and adapters.has_stored_base(model)


def _weight_type(dtype: Any) -> np.dtype:
    with contextlib.suppress(TypeError):
        if (found := jnp.dtype("float32" if dtype is None else dtype)).name in ("float32", "bfloat16"):
            return found
    raise InputError(f"dtype must be 'float32' or 'bfloat16', not {dtype!r}.")


def _config(model: LanguageModel, params: PyTree) -> dict[str, Any]:
    # transformers rounds to the type named here, under the name that its release knows.
    widest = max((leaf.dtype for leaf in jax.tree.leaves(params)), key=lambda dtype: dtype.itemsize)
    settings = json.loads(dict(model.documents)[CONFIG])
    settings.pop("auto_map", None)  # it names code in the original folder, which is neither run nor copied
    return settings | {"dtype": widest.name, "torch_dtype": widest.name}


def _text_documents(model: LanguageModel) -> dict[str, Any]:
    """The tokenizer's files and the generation settings."""
    documents: dict[str, Any] = dict(model.documents)
    settings = json.loads(documents.pop(CONFIG))
    older = {name: settings[name] for name in generation_settings.NAMES if settings.get(name) is not None}
    return {GENERATION: older} | documents | dict(model.tokenizer.files)


def _beside_adapters(model: LanguageModel) -> dict[str, Any]:
    config = json.loads(dict(model.documents)[CONFIG])
    return _text_documents(model) | standing_alone(dict(model.tokenizer.files), config)
