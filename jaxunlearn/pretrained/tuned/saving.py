"""Writing a classifier for the library that it came from."""

import os

from flax import nnx

from jaxunlearn.core.errors import InputError, UnsupportedError, require_choice
from jaxunlearn.core.history import inherited_guarantee
from jaxunlearn.core.models.model import Model
from jaxunlearn.hub.history import history_documents
from jaxunlearn.hub.writing import require_new, write_folder
from jaxunlearn.nets import lora
from jaxunlearn.pretrained.text.backbone import TextBackbone
from jaxunlearn.pretrained.tuned import peft
from jaxunlearn.pretrained.tuned.heads import kind_of
from jaxunlearn.pretrained.tuned.model import Classifier


def save(model: Model, folder: str | os.PathLike[str], *, merge: bool | None = None) -> None:
    """Write a classifier to a new or empty folder that transformers, PEFT or timm loads. All is written, or nothing.

    The folder has the tokenizer or the preprocessing, the names of the classes and the guarantee.

    Args:
        merge: Whether LoRA adapters are added into the weights, or written alone for PEFT. By default a text model's
            are written alone, unless its base is itself a classifier. Taking them off such a base would undo a
            request, so after one they must be merged. An image model's always are.
    """
    if not isinstance(model, Classifier):
        raise InputError(
            f"ju.pretrained.save takes a model from ju.pretrained.classifier, not a {type(model).__name__}. Of a "
            "Result pass .model, and of an ensemble .member(shard). ju.save writes any other model."
        )
    require_choice("merge", merge, (None, True, False))
    require_new(folder)
    backbone, adapter = model.reader.backbone, model.adapter
    if merge is False and adapter is None:
        raise InputError("merge=False writes an adapter alone, but this model has none. Leave merge out.")
    if merge is False and adapter and adapter.tuned and inherited_guarantee(model) is not None:
        raise UnsupportedError(
            f"This adapter may only hide what {adapter.base} still knows of the forgotten rows, so whoever loads that "
            "base without it would have them back. Leave merge out, and delete the base."
        )
    takes_images = not isinstance(backbone, TextBackbone)
    if merge is False and takes_images:
        raise UnsupportedError(
            "PEFT finds an adapter's layers by their names, which for image models differ between releases of "
            "transformers. Leave merge out, and the adapter is added into the weights."
        )
    if adapter is not None and not (adapter.tuned or takes_images if merge is None else merge):
        own, arrays = peft.written(model, adapter)
        write_folder(folder, backbone.files | own | history_documents(model, arrays), arrays)
        return
    network, kind = model.to_nnx(), kind_of(backbone.config)
    lora.merge(network)
    encoder, head = (nnx.to_pure_dict(nnx.state(part)) for part in (network.encoder, network.head))
    arrays = {kind.root + name: value for name, value in backbone.weight_map.write(encoder).items()}
    arrays |= kind.weight_map.write(head)
    write_folder(folder, backbone.files | history_documents(model, arrays), arrays)
