"""Pretrained encoders of texts and images, read from Hugging Face's files without PyTorch."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxunlearn.core.data.dataset import Dataset, borrowed
from jaxunlearn.core.errors import InputError, StorageError, UnsupportedError, listed, require_choice, require_count
from jaxunlearn.core.models.model import PyTree
from jaxunlearn.hub.download import located
from jaxunlearn.hub.folder import CONFIG, contents, decoded, opened_weights, read_config
from jaxunlearn.pretrained.backbone import Backbone
from jaxunlearn.pretrained.embedding import embedded
from jaxunlearn.pretrained.images.backbone import ResNetBackbone, VitBackbone
from jaxunlearn.pretrained.text.backbone import TextBackbone

_KINDS: tuple[type[Backbone], ...] = (TextBackbone, VitBackbone, ResNetBackbone)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Encoder:
    """A frozen network from texts or images to features, with its checkpoint's own preprocessing. `load` makes one."""

    backbone: Backbone
    weights: PyTree

    def __repr__(self) -> str:
        return f"Encoder({_architecture(self.backbone.config)!r}, width={self.width})"

    @property
    def width(self) -> int:
        """The number of features of a row."""
        return self.backbone.width

    def embed(self, rows: Any, *, mesh: Mesh | None = None, progress: bool = False) -> np.ndarray:
        """The float32 features, (rows, width). A row's have the same bits whatever is embedded with it.

        Args:
            rows: Texts or images: a `Dataset`, or anything that one accepts. They are read a few at a time.
            mesh: Share the batches among these devices.
            progress: Show a progress bar.
        """
        if isinstance(rows, str | bytes | Path):
            raise InputError(f"embed takes several rows, not one {type(rows).__name__}. Put it in a list.")
        if isinstance(rows, list | tuple) and not rows:
            return np.zeros((0, self.width), np.float32)
        data = rows if isinstance(rows, Dataset) else borrowed(rows)
        return embedded(self.backbone, self.weights, data, mesh, progress)

    def network(self) -> nnx.Module:
        """A Flax module with these weights, from preprocessed rows to features."""
        return nnx.merge(self.backbone.abstract[0], self.weights, copy=True)

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """JSON settings and arrays that hold all of it, so that `restore` needs no other file and no connection."""
        files, (pooling, max_tokens) = self.backbone.files, self.backbone.options
        arrays = {f"file.{at}": np.frombuffer(content, np.uint8) for at, content in enumerate(files.values())}
        arrays |= {f"weight.{name}": value for name, value in self.backbone.weight_map.write(self.weights).items()}
        return {"pooling": pooling, "max_tokens": max_tokens, "files": list(files)}, arrays

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Self:
        """The inverse of `export`."""
        try:
            files = {name: arrays[f"file.{at}"].tobytes() for at, name in enumerate(settings["files"])}
            backbone = backbone_of(files, settings["pooling"], settings["max_tokens"])
        except KeyError as error:
            raise StorageError(f"The saved encoder lacks {error}. Restore it from a backup.") from error
        weights = {name.removeprefix("weight."): arrays[name] for name in arrays if name.startswith("weight.")}
        return cls.filled(backbone, weights)

    @classmethod
    def filled(cls, backbone: Backbone, arrays: Mapping[str, Any]) -> Self:
        """With a checkpoint's arrays. Those of a head are left out."""
        own = backbone.own(arrays)
        with jax.set_mesh(None):
            return cls(backbone, backbone.weight_map.read(backbone.abstract[1], own))


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    pooling: str | None = None,
    max_tokens: int | None = None,
    revision: str | None = None,
) -> Encoder:
    """An encoder of texts or of images, from a folder or by its name on the Hugging Face Hub.

    Args:
        pooling: "mean" or "cls", for the mean over the tokens or the first token; by default as the checkpoint says.
        max_tokens: Where a text is cut, special tokens included; by default as the checkpoint says.
        revision: A branch, tag or commit on the Hub; by default the main branch.
    """
    if pooling is not None:
        require_choice("pooling", pooling, ("mean", "cls"))
    if max_tokens is not None:
        require_count("max_tokens", max_tokens)
    folder = checkpoint_folder(name_or_folder, revision)
    backbone = backbone_in(folder, pooling, max_tokens and int(max_tokens))
    with opened_weights(folder) as arrays:
        return Encoder.filled(backbone, arrays)


def checkpoint_folder(name_or_folder: Any, revision: str | None, without: Sequence[str] = ()) -> Path:
    """The folder of an encoder's checkpoint, downloaded if need be, apart from the files `without`."""

    def needed(folder: Path) -> Sequence[str]:
        kind = _kind(read_config(folder))
        files = contents(folder, CONFIG, *(name for name in kind.FILES if name not in without))
        return [name for name in kind.needed(files) if name not in without]

    return located(
        name_or_folder, revision, [name for kind in _KINDS for name in kind.FILES if name not in without], needed
    )


def backbone_in(
    folder: Path, pooling: str | None = None, max_tokens: int | None = None, without: Sequence[str] = ()
) -> Backbone:
    kind = _kind(read_config(folder))
    return kind(contents(folder, CONFIG, *(name for name in kind.FILES if name not in without)), pooling, max_tokens)


def backbone_of(files: Mapping[str, bytes], pooling: str | None, max_tokens: int | None = None) -> Backbone:
    return _kind(decoded(CONFIG, files[CONFIG]))(files, pooling, max_tokens)


def _kind(config: Mapping[str, Any]) -> type[Backbone]:
    if config.get("quantization_config"):
        raise UnsupportedError("The model is quantised, which is not implemented. Use its floating-point original.")
    for kind in _KINDS:
        if kind.serves(config):
            return kind
    known = [name for kind in _KINDS for name in kind.KNOWN]
    raise UnsupportedError(
        f"The architecture {_architecture(config)!r} is not implemented. Use one of {listed(known, len(known))}, or "
        "give ju.pretrained.fit a function that runs the model in its own library."
    )


def _architecture(config: Mapping[str, Any]) -> Any:
    return config.get("architecture") or config.get("model_type")
