"""What a kind of checkpoint provides, so that `Encoder` can run it."""

import abc
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from flax import nnx

from jaxunlearn.core.models.model import PyTree
from jaxunlearn.hub.folder import CONFIG, decoded
from jaxunlearn.hub.weights import WeightMap


class Backbone(abc.ABC):
    """An encoder without its weights: the network, the names of its weights, and how a row becomes its input.

    It is a function of its three arguments, so they are all that is compared, pickled and stored.

    Args:
        files: The contents of those of `FILES` that the checkpoint has.
        pooling, max_tokens: As `load` takes them.

    Attributes:
        FILES: Every file that is read, but the weights.
        KNOWN: The architectures, for a message.
        CHUNK: How many raw rows are held at once.
        weight_map: For all of the network's variables, running statistics included.
        width: The number of features.
    """

    FILES: ClassVar[tuple[str, ...]]
    KNOWN: ClassVar[tuple[str, ...]]
    CHUNK: ClassVar[int]
    weight_map: WeightMap
    width: int

    def __init__(self, files: Mapping[str, bytes], pooling: str | None, max_tokens: int | None) -> None:
        self.files, self.options = dict(files), (pooling, max_tokens)
        self.config: dict[str, Any] = decoded(CONFIG, files[CONFIG])

    @classmethod
    @abc.abstractmethod
    def serves(cls, config: Mapping[str, Any]) -> bool:
        """Whether `config.json` is of this kind."""

    @classmethod
    def needed(cls, files: Mapping[str, bytes]) -> Sequence[str]:
        """Refuse a model before its weights are downloaded. Returns the files whose absence would change it unseen."""
        cls(files, None, None)
        return ()

    @abc.abstractmethod
    def network(self) -> nnx.Module:
        """With any weights. It maps stacked `prepared` rows to (rows, width), and no row affects another."""

    @abc.abstractmethod
    def own(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """A checkpoint's arrays, unread, under the names in `weight_map` and without those of any head."""

    @abc.abstractmethod
    def prepared(self, row: Any) -> np.ndarray:
        """The network's input for one raw row. An `InputError`'s message goes on from the name of the row."""

    @abc.abstractmethod
    def batch_size(self, shape: tuple[int, ...], platform: str) -> int:
        """How many prepared rows of this shape make a batch on a "cpu", "gpu" or "tpu". Every batch is padded to it."""

    @cached_property
    def abstract(self) -> tuple[Any, PyTree]:
        """The network's graph, and the shapes of all its variables. Nothing is allocated."""
        network = nnx.eval_shape(self.network)
        network.eval()
        graph, state = nnx.split(network)
        return graph, nnx.to_pure_dict(state)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Backbone) and (self.options, self.files) == (other.options, other.files)

    def __hash__(self) -> int:
        return hash((self.options, self.files[CONFIG]))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.files, *self.options)
