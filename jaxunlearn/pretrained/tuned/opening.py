"""Opening a checkpoint as a classifier."""

import json
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from jaxunlearn.checkpoint.atomic import folder_at
from jaxunlearn.core.errors import InputError, require_count
from jaxunlearn.hub.folder import ADAPTER, CONFIG, contents, decoded, opened_weights
from jaxunlearn.hub.history import with_saved_history
from jaxunlearn.nets.lora import require_key
from jaxunlearn.pretrained.backbone import Backbone
from jaxunlearn.pretrained.encoder import Encoder, backbone_in, checkpoint_folder
from jaxunlearn.pretrained.text import sentence
from jaxunlearn.pretrained.text.backbone import TextBackbone
from jaxunlearn.pretrained.tuned import heads, peft
from jaxunlearn.pretrained.tuned.model import Adapter, Classifier, Network, classifier_backbone
from jaxunlearn.training.digests import digest_of

_TOKENIZER = "tokenizer_config.json"
# As by a head in transformers.
_IGNORED = sentence.FILES
# The frozen weights that are in use, by their hashes. A recipe opens its checkpoint anew for each model.
_in_use = weakref.WeakValueDictionary[str, jax.Array]()


def classifier(
    name_or_folder: str | os.PathLike[str],
    *,
    classes: Any = None,
    lora_rank: int | None = None,
    key: jax.Array | None = None,
    max_tokens: int | None = None,
    revision: str | None = None,
) -> Classifier:
    """A fine-tuned checkpoint as it is, or an encoder with a new head. It is a network that takes raw texts or images.

    Args:
        name_or_folder: A name on the Hugging Face Hub, or a folder. That may hold an adapter that `save` wrote.
        classes: Give it a new head for these classes: a list of names, or a count for labels from 0.
        lora_rank: Freeze the encoder, and train only the head and LoRA adapters of this rank.
        key: For the new weights; by default `jax.random.key(0)`.
        max_tokens: Where a text is cut, special tokens included; by default as the tokenizer says.
        revision: A branch, tag or commit on the Hub; by default the main branch.
    """
    if ((folder := folder_at(name_or_folder)) / ADAPTER).exists():
        if any(each is not None for each in (classes, lora_rank, max_tokens, revision)):
            raise InputError(
                f"{folder} holds an adapter, which opens only as it is. Leave classes, lora_rank, max_tokens and "
                "revision out, or first merge it with ju.pretrained.save(model, folder, merge=True)."
            )
        return _saved_adapter(folder)
    is_local, folder = folder.is_dir(), checkpoint_folder(name_or_folder, revision, _IGNORED)
    found, (head_key, lora_key) = backbone_in(folder, without=_IGNORED), _keys(key)
    tuned, adapter = heads.is_classifier(found.config), None
    if classes is None and not tuned:
        raise InputError(
            f"{name_or_folder} has no head that classifies a whole text or image. Pass classes= a list of their "
            "names, or their number, to give it one."
        )
    if lora_rank is not None:
        require_count("lora_rank", lora_rank, most=found.width)
        base = str(folder if is_local else name_or_folder)
        adapter = Adapter(int(lora_rank), 2 * int(lora_rank), base, revision, tuned)
    backbone = classifier_backbone(_files(found, classes, max_tokens))
    with opened_weights(folder) as arrays, jax.set_mesh(None):
        network = Network(backbone, _encoder(backbone, arrays, frozen=adapter is not None))
        network.head.fill(heads.kind_of(backbone.config), arrays, None if classes is None else head_key)
        if adapter is not None:
            network.adapt(adapter, lora_key)
    model = Classifier.of(backbone, network, adapter)
    return _with_history(model, folder) if classes is None else model


def _saved_adapter(folder: Path) -> Classifier:
    adapter = peft.read_adapter(folder)
    base = checkpoint_folder(adapter.base, adapter.revision, _IGNORED)
    backbone = classifier_backbone(contents(folder, CONFIG, *backbone_in(base, without=_IGNORED).FILES))
    with opened_weights(base) as arrays, jax.set_mesh(None):
        network = Network(backbone, _encoder(backbone, arrays, frozen=True))
        network.adapt(adapter, jax.random.key(0))
        peft.fill(network, backbone, folder)
    model = Classifier.of(backbone, network, adapter)
    peft.require_own_base(model, folder)
    return _with_history(model, folder)


def _with_history(model: Classifier, folder: Path) -> Classifier:
    with opened_weights(folder) as arrays:
        return with_saved_history(model, folder, arrays)


def _keys(key: Any) -> jax.Array:
    if key is not None:
        require_key(key)
    with jax.set_mesh(None):
        return jax.random.split(jax.random.key(0) if key is None else key)


def _files(found: Backbone, classes: Any, max_tokens: int | None) -> dict[str, bytes]:
    """Those of the classifier, which say all that was chosen."""
    files = found.files
    config = dict(found.config) if classes is None else heads.with_classes(found.config, classes)
    # transformers would round the saved weights to the type that is named here.
    changed = {CONFIG: config | dict.fromkeys(sorted(config.keys() & {"dtype", "torch_dtype"}), "float32")}
    if max_tokens is not None:
        if not isinstance(found, TextBackbone):
            raise InputError("max_tokens is for texts, and this model takes images. Leave it out.")
        require_count("max_tokens", max_tokens, most=found.shape.context)
        changed[_TOKENIZER] = decoded(_TOKENIZER, files.get(_TOKENIZER, b"{}")) | {"model_max_length": int(max_tokens)}
    return files | {name: json.dumps(value, indent=2).encode() + b"\n" for name, value in changed.items()}


def _encoder(backbone: Backbone, arrays: Mapping[str, Any], *, frozen: bool) -> nnx.Module:
    weights = Encoder.filled(backbone, arrays).weights
    if frozen:
        weights = jax.tree.map(lambda leaf: _in_use.setdefault(digest_of(leaf), leaf), weights)
    return Encoder(backbone, weights).network()
