"""An encoder with a head, as a `Model` that takes raw rows."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.errors import StorageError, UnsupportedError
from jaxunlearn.core.history import History, inherited_guarantee, stamped
from jaxunlearn.core.models import pytree
from jaxunlearn.core.models.flax_models import from_nnx
from jaxunlearn.core.models.leaves import export_leaves, restore_leaves
from jaxunlearn.core.models.losses import cross_entropy
from jaxunlearn.core.models.model import Model, Source
from jaxunlearn.core.models.on_mesh import sharded_like
from jaxunlearn.core.scratch import initial_model
from jaxunlearn.hub.folder import CONFIG, decoded
from jaxunlearn.nets import lora
from jaxunlearn.pretrained.backbone import Backbone
from jaxunlearn.pretrained.encoder import backbone_of
from jaxunlearn.pretrained.text.network import PADDING
from jaxunlearn.pretrained.tuned.heads import Head, classes_of, kind_of
from jaxunlearn.pretrained.tuned.reader import Reader


class Adapter(NamedTuple):
    """
    Attributes:
        base, revision: Where the frozen weights came from.
        tuned: Whether that checkpoint is a classifier, and so may know the rows of a request.
    """

    rank: int
    alpha: float
    base: str
    revision: str | None
    tuned: bool


class Network(nnx.Module):
    def __init__(self, backbone: Backbone, encoder: Any) -> None:
        self.encoder, self.with_mean = encoder, backbone.config.get("model_type") == "dinov2"
        width, classes = backbone.width * (1 + self.with_mean), classes_of(backbone.config)[0]
        self.head = Head(kind_of(backbone.config), width, classes)

    def __call__(self, x: Batch) -> jax.Array:
        if isinstance(x, Mapping):
            x = jnp.where(x["attention_mask"], x["input_ids"], PADDING)
        if not self.with_mean:
            return self.head(self.encoder(x))
        tokens = self.encoder.hidden(x)
        return self.head(jnp.concatenate([tokens[:, 0], tokens[:, 1:].mean(axis=1)], axis=1))

    def adapt(self, adapter: Adapter, key: jax.Array) -> None:
        if not hasattr(self.encoder, "blocks"):
            raise UnsupportedError(
                "LoRA adapts a transformer's linear layers, and a ResNet has none. Leave lora_rank out."
            )
        lora.adapt(self.encoder, adapter.rank, adapter.alpha, key)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Classifier(Model):
    """What `ju.pretrained.classifier` returns. With LoRA, `params` holds only the adapters and the head."""

    reader: Reader = dataclasses.field()
    adapter: Adapter | None

    kind: ClassVar[str] = "classifier"

    @classmethod
    def of(cls, backbone: Backbone, network: Network, adapter: Adapter | None) -> Self:
        forward, params, state = lora.Adapted.of(network, ["head"]) if adapter else from_nnx(network, None, None)
        reader = Reader(backbone)
        return cls(params=params, state=state, loss=cross_entropy, forward=forward, reader=reader, adapter=adapter)

    @property
    def classes(self) -> np.ndarray:
        """The label of each column of `logits`."""
        count, names = classes_of(self.reader.backbone.config)
        return np.array(names or range(count))

    def __reduce__(self) -> tuple[Any, ...]:
        return pytree.reduced(_fit_to_keep(self))

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        kept = _fit_to_keep(self)
        (settings, arrays), files = export_leaves(kept), self.reader.backbone.files
        arrays |= {f"file.{at}": np.frombuffer(content, np.uint8) for at, content in enumerate(files.values())}
        own = {"files": list(files), "adapter": kept.adapter, "own_loss": self.loss is not cross_entropy}
        return settings | own, arrays

    @classmethod
    def restore(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], history: History, source: Source
    ) -> Self:
        like = initial_model(source.recipe, jax.random.key(0)) if source.recipe else source.like
        if like is None and settings["own_loss"]:
            raise StorageError(
                f"The model in {source.folder} had a loss of your own. Pass like= a model with that loss."
            )
        backbone = classifier_backbone(
            {name: arrays[f"file.{at}"].tobytes() for at, name in enumerate(settings["files"])}
        )
        adapter = settings["adapter"] and Adapter(*settings["adapter"])

        def blank() -> Model:
            network = Network(backbone, backbone.network())
            if adapter:
                network.adapt(adapter, jax.random.key(0))
            return cls.of(backbone, network, adapter)

        model = restore_leaves(settings, arrays, jax.eval_shape(blank), source.folder).replace(history=history)
        return cast(Self, model if like is None else sharded_like(model.replace(loss=like.loss), like))


def _fit_to_keep(model: Classifier) -> Classifier:
    """Merged, if its adapter only hides rows: the base alone would be the whole model from before the request."""
    guarantee = inherited_guarantee(model)
    if not (model.adapter and model.adapter.tuned) or guarantee is None or guarantee.kind == "exact":
        return model
    lora.merge(network := model.to_nnx())
    merged = Classifier.of(model.reader.backbone, network, None)
    return stamped(merged.replace(loss=model.loss, history=model.history._replace(guarantee=guarantee)))


def classifier_backbone(files: Mapping[str, bytes]) -> Backbone:
    """A transformer's head reads its first token."""
    return backbone_of(files, None if "architecture" in decoded(CONFIG, files[CONFIG]) else "cls")
