"""Each architecture's classification head, as transformers or timm has it, and how `config.json` describes it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxunlearn.core.errors import InputError, StorageError, UnsupportedError, listed, require_count
from jaxunlearn.core.limits import MOST_WIDTH
from jaxunlearn.hub.weights import WeightMap
from jaxunlearn.nets.linear import Linear

_ACTIVATIONS = {"tanh": jnp.tanh, "relu": jax.nn.relu}
# That of a new layer's weights in transformers.
_SPREAD = 0.02


class Kind(NamedTuple):
    """
    Attributes:
        architecture: The class in transformers; empty for timm.
        root: What the names of the encoder's weights begin with.
        output, hidden: Their names for the head's last layer, and for any before it.
    """

    architecture: str
    root: str
    output: str
    hidden: str | None = None
    activation: str = "tanh"

    @property
    def weight_map(self) -> WeightMap:
        return WeightMap({"output": self.output} | ({"hidden": self.hidden} if self.hidden else {}))


_ROBERTA = "roberta.", "classifier.out_proj", "classifier.dense"
_KINDS = {
    "bert": Kind("BertForSequenceClassification", "bert.", "classifier", "bert.pooler.dense"),
    "distilbert": Kind("DistilBertForSequenceClassification", "distilbert.", "classifier", "pre_classifier", "relu"),
    "roberta": Kind("RobertaForSequenceClassification", *_ROBERTA),
    "xlm-roberta": Kind("XLMRobertaForSequenceClassification", *_ROBERTA),
    "vit": Kind("ViTForImageClassification", "vit.", "classifier"),
    "dinov2": Kind("Dinov2ForImageClassification", "dinov2.", "classifier"),
}
_TIMM = Kind("", "", "fc")


class Head(nnx.Module):
    def __init__(self, kind: Kind, width: int, classes: int) -> None:
        self.activation = kind.activation
        self.hidden = Linear(width, width) if kind.hidden else None
        self.output = Linear(width, classes)

    def __call__(self, features: jax.Array) -> jax.Array:
        return self.output(features if self.hidden is None else _ACTIVATIONS[self.activation](self.hidden(features)))

    def fill(self, kind: Kind, arrays: Mapping[str, Any], key: jax.Array | None) -> None:
        """From a checkpoint. With a key, the last layer is drawn afresh, and so is one before it that is not there."""
        weights = nnx.to_pure_dict(nnx.state(self))
        for number, (layer, name) in enumerate(kind.weight_map.names.items()):
            # An encoder that was saved without a head has its pooler without the root.
            spellings = name, name.removeprefix(kind.root)
            own = {
                f"{name}.{leaf}": arrays[at]
                for leaf in weights[layer]
                for each in spellings
                if (at := f"{each}.{leaf}") in arrays
            }
            if key is None or (own and layer == "hidden"):
                weights |= kind.weight_map.read({layer: weights[layer]}, own)
            else:
                shape = weights[layer]["weight"].shape
                drawn = _SPREAD * jax.random.normal(jax.random.fold_in(key, number), shape, jnp.float32)
                weights[layer] = {"weight": drawn, "bias": jnp.zeros(shape[0], jnp.float32)}
        nnx.update(self, weights)


def kind_of(config: Mapping[str, Any]) -> Kind:
    return _TIMM if "architecture" in config else _KINDS[config["model_type"]]


def is_classifier(config: Mapping[str, Any]) -> bool:
    """Other heads, such as one for each token, have weights of the same names and shapes."""
    kind = kind_of(config)
    return bool(_timm_count(config)) if kind is _TIMM else config.get("architectures") == [kind.architecture]


def classes_of(config: Mapping[str, Any]) -> tuple[int, tuple[str, ...] | None]:
    """Their number, and their names unless those are placeholders."""
    if kind_of(config) is _TIMM:
        count, names = _timm_count(config), config.get("label_names")
    else:
        names = config.get("id2label")
        count = len(names) if isinstance(names, dict) else config.get("num_labels", 2)
    problem = config.get("problem_type") or ("regression" if count == 1 else "single_label_classification")
    if problem != "single_label_classification":
        raise UnsupportedError(
            f"The checkpoint's problem_type is {problem!r}, and only one class for each row is implemented. Pass "
            "classes= to give it a new head."
        )
    require_count("The checkpoint's number of classes", count, least=2, most=MOST_WIDTH)
    if names is None:
        return count, None
    names = [names.get(str(at)) for at in range(count)] if isinstance(names, dict) else names
    if not (isinstance(names, list) and len(names) == count and all(isinstance(name, str | int) for name in names)):
        raise StorageError(f"config.json does not name each of the classes 0 to {count - 1:,}. Restore the file.")
    return count, None if names in (_placeholders(count), list(range(count))) else tuple(map(str, names))


def with_classes(config: Mapping[str, Any], classes: Any) -> dict[str, Any]:
    """The settings of the same encoder under a head for those classes."""
    count, names = _checked(classes)
    stale = "num_labels", "_num_labels", "problem_type", "finetuning_task", "label_names", "label_descriptions"
    own = {name: value for name, value in config.items() if name not in stale}
    if (kind := kind_of(config)) is _TIMM:
        for section in own.keys() & {"pretrained_cfg", "model_args"}:
            own[section] = {name: value for name, value in (own[section] or {}).items() if name not in stale}
            own[section] |= {"num_classes": count}
        return own | {"num_classes": count} | ({"label_names": names} if names else {})
    labels = {str(at): name for at, name in enumerate(names or _placeholders(count))}
    numbers = {name: int(at) for at, name in labels.items()}
    return own | {"architectures": [kind.architecture], "id2label": labels, "label2id": numbers}


def _checked(classes: Any) -> tuple[int, list[str] | None]:
    if isinstance(classes, str | Mapping) or not hasattr(classes, "__len__") or getattr(classes, "ndim", 1) == 0:
        require_count("classes", classes, least=2, most=MOST_WIDTH)
        return int(classes), None
    if isinstance(classes, set | frozenset):
        raise InputError("classes is a set, whose order changes from one run to the next. Pass sorted(classes).")
    names = list(classes)
    require_count("The number of classes", len(names), least=2, most=MOST_WIDTH)
    if all(isinstance(name, int | np.integer) for name in names) and names == list(range(len(names))):
        return len(names), None
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise InputError(
            f"classes must be a count, or a list of distinct strings, not {listed(names)}. For labels y that are "
            "strings, pass sorted(set(y)). Labels that are numbers must run from 0."
        )
    return len(names), list(map(str, names))


def _timm_count(config: Mapping[str, Any]) -> Any:
    return config.get("num_classes", config.get("pretrained_cfg", {}).get("num_classes"))


def _placeholders(count: int) -> list[str]:
    return [f"LABEL_{at}" for at in range(count)]
