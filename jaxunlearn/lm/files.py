"""Language models in Hugging Face's format, read and written without PyTorch. Nothing is ever unpickled."""

import contextlib
import dataclasses
import json
import os
import re
import secrets
import shutil
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.checkpoint import atomic
from jaxunlearn.checkpoint.atomic import folder_at
from jaxunlearn.core.errors import InputError, StorageError, UnsupportedError, listed, require_choice
from jaxunlearn.core.extras import require_extra
from jaxunlearn.core.guarantee import Guarantee
from jaxunlearn.core.history import FAILURES, History
from jaxunlearn.core.limits import parsed
from jaxunlearn.core.models.losses import cross_entropy
from jaxunlearn.core.models.model import PyTree, stamped
from jaxunlearn.lm.hub import generation_settings, tokenizer as tokenizers, weights
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.transformer import config as configs
from jaxunlearn.lm.transformer.decoder import abstract

_ADAPTER = "adapter_config.json"
_CONFIG = "config.json"
_GENERATION = "generation_config.json"
_GUARANTEE = "jaxunlearn.json"
_TOKENIZER_SETTINGS = "tokenizer_config.json"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_MOST_BYTES = 2**27  # of any file but the weights
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def load(name_or_folder: str | os.PathLike[str], *, dtype: Any = None, revision: str | None = None) -> LanguageModel:
    """A GPT-2, GPT-Neo, OPT or Llama model with its tokenizer, from a folder or by its name on the Hugging Face Hub.

    Args:
        dtype: Of the weights, however they are stored: float32 by default, or bfloat16.
        revision: A branch, tag or commit on the Hub; by default the main branch.
    """
    dtype, folder = _weight_type(dtype), _located(name_or_folder, revision)
    config, settings = _read_config(folder), _json(folder / _CONFIG)
    documents = _contents(folder, _CONFIG, _GENERATION)
    generation = generation_settings.read(_json(folder / _GENERATION) if _GENERATION in documents else settings)
    tokenizer = tokenizers.read(_contents(folder, *tokenizers.FILES), settings, generation.ends)
    return stamped(
        LanguageModel(
            params=_read_weights(folder, config, dtype),
            state={},
            loss=cross_entropy,
            forward=abstract(config)[0],
            history=_read_history(folder / _GUARANTEE),
            config=config,
            tokenizer=tokenizer,
            _documents=tuple(documents.items()),
            _generation=generation,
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
    # A folder that exists is filled and not replaced, since it may be a mount point or someone's working directory.
    inside = target.exists()
    draft = (target if inside else target.parent) / f".{target.name}.{secrets.token_hex(8)}.partial"
    try:
        draft.mkdir(parents=True)
        _write(model, draft)
        for path in (*draft.iterdir(), draft):
            atomic._sync(path)
        if not inside:
            draft.rename(target)
        elif list(target.iterdir()) != [draft]:
            raise StorageError(f"Files were put in {target} during the save. Choose a new or empty folder.")
        else:
            # Without its config a folder is no model, so that goes last.
            for path in sorted(draft.iterdir(), key=lambda path: path.name == _CONFIG):
                path.rename(target / path.name)
        atomic._sync(target if inside else target.parent)
    except (OSError, require_extra("safetensors", "lm").SafetensorError) as error:
        raise StorageError(f"Cannot save to {target}: {error}. Check its permissions and free space.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def require_new(folder: str | os.PathLike[str]) -> Path:
    """The folder, if `save` may write there. That of any model is refused, as it is not empty."""
    target = folder_at(folder)
    require_extra("huggingface_hub", "lm")
    if target.is_relative_to(folder_at(require_extra("huggingface_hub.constants", "lm").HF_HUB_CACHE)):
        raise StorageError(f"{target} is in the Hugging Face cache, which holds the originals. Choose another folder.")
    try:
        names = sorted(path.name for path in target.iterdir())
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


def _read_config(folder: Path) -> configs.Config:
    if (folder / _ADAPTER).exists():
        raise UnsupportedError(
            f"{folder} has {_ADAPTER}, and adapters are not read. Merge it with PEFT's merge_and_unload, and save "
            "that model to a new folder."
        )
    return configs.read(_json(folder / _CONFIG))


def _located(name_or_folder: Any, revision: Any) -> Path:
    if revision is not None and not (isinstance(revision, str) and revision):
        raise InputError(f"revision must be the name of a branch, a tag or a commit, not {revision!r}.")
    folder = folder_at(name_or_folder)
    if folder.is_dir():
        if revision is not None:
            raise InputError(f"{folder} is a folder, which has no revision {revision!r}. Leave the revision out.")
        return folder
    if folder.exists() or not isinstance(name_or_folder, str) or not _HUB_NAME.fullmatch(name_or_folder):
        raise StorageError(
            f"{folder} is not a folder. Pass the one that holds {_CONFIG}, or a name such as 'EleutherAI/gpt-neo-125m'."
        )
    # The settings come first, so that an unsupported model is refused before its gigabytes are fetched.
    small = [_CONFIG, _GENERATION, _GUARANTEE, _INDEX, _ADAPTER, *tokenizers.FILES]
    folder = _downloaded(name_or_folder, revision, small)
    if not (folder / _ADAPTER).exists():
        _require_cached(name_or_folder, revision, folder, [_CONFIG])
    _read_config(folder)
    folder = _downloaded(name_or_folder, revision, [*small, *_weight_files(folder)])
    vocabulary = [] if tokenizers.is_whole(_contents(folder, *tokenizers.FILES)) else ["tokenizer.json"]
    _require_cached(name_or_folder, revision, folder, [*_weight_files(folder), *vocabulary, _TOKENIZER_SETTINGS])
    return folder


def _downloaded(name: str, revision: str | None, files: list[str]) -> Path:
    hub = require_extra("huggingface_hub", "lm")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=files, **({"revision": revision} if revision else {})))
    except Exception as error:  # the classes differ between releases of the client and of its HTTP library
        if partial := getattr(error, "snapshot_path", None):
            raise _partly_cached(name, f"some files in {partial}") from error
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise StorageError(
            f"{name!r} is not a folder, and downloading it from the Hugging Face Hub failed ({type(error).__name__}: "
            f"{cause}). Check the name, revision and connection, log in if the model is gated, or pass a folder."
        ) from error


def _require_cached(name: str, revision: str | None, folder: Path, files: list[str]) -> None:
    """Out of the Hub's reach, its client may return whatever is cached. So a file is absent only if the Hub said so."""
    hub, errors = require_extra("huggingface_hub", "lm"), require_extra("huggingface_hub.errors", "lm")
    for file in files:
        if (folder / file).exists() or hub.try_to_load_from_cache(name, file, revision=revision) is not None:
            continue
        try:
            hub.hf_hub_download(name, file, revision=revision)
        except Exception as error:
            if isinstance(error, errors.LocalEntryNotFoundError) or not isinstance(error, errors.EntryNotFoundError):
                raise _partly_cached(name, file) from error


def _partly_cached(name: str, missing: str) -> StorageError:
    return StorageError(
        f"{name!r} is only partly in the Hugging Face cache, which lacks {missing}, and the Hub cannot be reached. "
        "Load it once with a connection and without HF_HUB_OFFLINE, or pass a folder that holds all of it."
    )


def _contents(folder: Path, *names: str) -> dict[str, bytes]:
    try:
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


def _json(path: Path) -> dict[str, Any]:
    if not (found := _contents(path.parent, path.name)):
        raise StorageError(f"{path} is missing. Pass a model in Hugging Face's format.")
    try:
        if isinstance(value := parsed(found[path.name]), dict):
            return value
        raise ValueError("it is not a JSON object")
    except ValueError as error:
        raise StorageError(f"{path} is damaged: {error}. Restore it, or download the model again.") from error


def _weight_files(folder: Path) -> list[str]:
    if (folder / _WEIGHTS).exists() or not (folder / _INDEX).exists():
        return [_WEIGHTS]
    shards = _json(folder / _INDEX).get("weight_map")
    names = list(shards.values()) if isinstance(shards, dict) else []
    if not names or not all(isinstance(name, str) and re.fullmatch(r"[\w.-]+\.safetensors", name) for name in names):
        raise StorageError(f"{folder / _INDEX} does not map weights to safetensors files beside it. Restore it.")
    return sorted(set(names))


def _read_weights(folder: Path, config: configs.Config, dtype: np.dtype) -> PyTree:
    safetensors, names = require_extra("safetensors", "lm"), _weight_files(folder)
    if names == [_WEIGHTS] and not os.path.lexists(folder / _WEIGHTS):
        raise StorageError(
            f"{folder} has no {_WEIGHTS}. Weights in pytorch_model.bin are a pickle, which can run code, so they are "
            "never read. If you trust them, convert them in transformers: from_pretrained, then save_pretrained."
        )
    try:
        with contextlib.ExitStack() as stack:
            shards = [stack.enter_context(safetensors.safe_open(folder / name, "numpy")) for name in names]
            holders = {key: shard for shard in shards for key in shard.keys()}  # noqa: SIM118 (not a dict)
            for key, shard in holders.items():
                if re.fullmatch(r"F[468](_.*)?", kind := shard.get_slice(key).get_dtype()):
                    raise UnsupportedError(
                        f"{key} is stored as float{kind[1]} ({kind}), so the model is quantised and cannot be trained. "
                        "Use its original, in 16 or 32 bits."
                    )
            return weights.from_checkpoint(config, holders, lambda key: holders[key].get_tensor(key), dtype)
    except (OSError, safetensors.SafetensorError) as error:
        raise StorageError(
            f"The weights in {folder} cannot be read: {error}. Restore them, or download the model again."
        ) from error


def _read_history(path: Path) -> History:
    if not os.path.lexists(path):
        return History()
    try:
        entry = _json(path)
        if (failure := entry.get("failure")) is not None:
            require_choice("failure", failure, FAILURES)
        guarantee = None if failure and entry["guarantee"] is None else Guarantee(**entry["guarantee"])
        return History(guarantee=guarantee, failure=failure)
    except (KeyError, TypeError, InputError) as error:
        raise StorageError(f"{path} holds no valid guarantee ({error}). Restore it, or upgrade jaxunlearn.") from error


def _write(model: LanguageModel, folder: Path) -> None:
    documents = dict(model._documents)
    settings = json.loads(documents.pop(_CONFIG))
    # transformers rounds to the type named here, under the name that its release knows.
    widest = max((leaf.dtype for leaf in jax.tree.leaves(model.params)), key=lambda dtype: dtype.itemsize)
    written = {_CONFIG: settings | {"dtype": widest.name, "torch_dtype": widest.name}}
    if _GENERATION not in documents:
        names = generation_settings.NAMES
        written[_GENERATION] = {name: settings[name] for name in names if settings.get(name) is not None}
    guarantee, failure = model.guarantee, model.history.failure
    if guarantee is not None or failure is not None:
        written[_GUARANTEE] = {"guarantee": guarantee and dataclasses.asdict(guarantee), "failure": failure}
    documents |= {name: json.dumps(value, indent=2).encode() + b"\n" for name, value in written.items()}
    for name, content in (*documents.items(), *model.tokenizer._files):
        (folder / name).write_bytes(content)
    values = weights.to_checkpoint(model.config, model.params)
    require_extra("safetensors", "lm")
    require_extra("safetensors.numpy", "lm").save_file(values, folder / _WEIGHTS, metadata={"format": "pt"})
    shutil.copymode(folder / _CONFIG, folder / _WEIGHTS)  # safetensors ignores the umask
