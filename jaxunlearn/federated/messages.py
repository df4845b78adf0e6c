"""All that passes between a server and its clients."""

import dataclasses
import math
from collections.abc import Generator, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.keys import as_values
from jaxunlearn.core.errors import RequestError, listed
from jaxunlearn.federated.model import Algorithm, FederatedModel


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    """A client's weights after local training.

    Attributes:
        rows: How many rows it trained on, or their total weight. The server averages in proportion to it.
        weights: Every float array of the model by its path, such as "params/output/kernel", in at least float32.
    """

    client: str
    rows: float
    weights: Mapping[str, np.ndarray] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Statistics:
    """What a client, or all of them together, can say of each class. Every array has a leading class axis.

    Attributes:
        rows: How many rows were looked at.
        correct: How many of them the model got right.
        activations: For each convolution, by its kernel's path, the mean of ReLU(output) over those rows and all
            positions: classes by channels. Zero for a class with no rows.
        inputs: A batch of no rows. Its shape lets a server without data find the model's layers.
    """

    client: str
    rows: np.ndarray
    correct: np.ndarray
    activations: Mapping[str, np.ndarray] = dataclasses.field(repr=False)
    inputs: Any = dataclasses.field(repr=False)


class Round(NamedTuple):
    """Asks for an `Update`. The fields are the arguments of `client_update`."""

    round: int
    rounds: int
    seed: int
    algorithm: Algorithm
    without: tuple[int, ...] = ()
    renew_statistics: bool = False
    share: float = 1.0
    quick: bool = False


class Query(NamedTuple):
    """Asks for `Statistics`. The fields are the arguments of `client_statistics`."""

    activations: bool = True
    without: tuple[int, ...] = ()
    only: tuple[int, ...] | None = None


class Instruction(NamedTuple):
    model: FederatedModel
    clients: tuple[str, ...]
    task: Round | Query


Reply: TypeAlias = Update | Statistics
_Value = TypeVar("_Value")
# A server's side of a job, apart from any transport: it yields each instruction, and is sent the replies that came.
Exchange: TypeAlias = Generator[Instruction, Iterable[Reply], _Value]


def payload_bytes(message: Reply | FederatedModel) -> int:
    """The size of a message's arrays on the wire, where no float is narrower than float32."""
    parts = message if isinstance(message, FederatedModel) else vars(message)
    arrays = [leaf for leaf in jax.tree.leaves(parts) if hasattr(leaf, "nbytes")]
    return sum(max(leaf.nbytes, 4 * leaf.size) for leaf in arrays)


def class_numbers(name: str, labels: Any, count: float = math.inf) -> tuple[int, ...]:
    """Sorted and distinct. A label of another kind would match no row, and so be passed over in silence."""
    found = np.unique(as_values(labels, name)).tolist()
    if unknown := [each for each in found if isinstance(each, str) or each % 1 or not 0 <= each < count]:
        raise RequestError(f"{name} must be the model's classes, integer labels from 0; not {listed(unknown)}.")
    return tuple(map(int, found))


def classes_to_forget(labels: Any) -> tuple[int, ...]:
    if not (classes := class_numbers("classes", labels)):
        raise RequestError("classes is empty. Name one or more integer labels.")
    return classes


def client_name(data: Dataset, client: int | str | None) -> str:
    """The given name; else that of the one client that holds these rows."""
    if client is None and data.clients is not None and len(names := np.unique(data.clients)) == 1:
        return str(names[0])
    return "unnamed" if client is None else str(client)
