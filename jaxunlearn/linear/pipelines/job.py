"""One fit of a pipeline's steps: its rows, what it keeps for the next, and scikit-learn's own route."""

# ruff: noqa: NPY002

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, TypeVar

import joblib
import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import UnlearningError, UnsupportedError
from jaxunlearn.linear.pipelines.reading import Reading
from jaxunlearn.linear.pipelines.settings import has_unseeded_workers
from jaxunlearn.linear.pipelines.slots import Slots

T = TypeVar("T")

_GLOBAL_GENERATOR = threading.RLock()


@dataclasses.dataclass(eq=False)
class Job:
    """
    Attributes:
        earlier: The `kept` of the job on the view that `slots` follow. It is never changed.
        kept: Counts and sums of these rows, under keys that name all else that they depend on.
        updated, refitted: The names of the steps that took each route.
        random: The refitted steps that drew random numbers, or came after one that did.
    """

    data: Dataset
    reading: Reading
    slots: Slots
    seed: int
    earlier: dict[Any, Any] = dataclasses.field(default_factory=dict)
    kept: dict[Any, Any] = dataclasses.field(default_factory=dict)
    updated: list[str] = dataclasses.field(default_factory=list)
    refitted: list[str] = dataclasses.field(default_factory=list)
    random: list[Any] = dataclasses.field(default_factory=list)

    def carried(self, key: Any, follow: Callable[[Any], T]) -> T:
        """What `follow` makes of the earlier value under this key, or of None."""
        if key not in self.kept:
            self.kept[key] = follow(self.earlier.get(key))
        return self.kept[key]

    def column_key(self, column: int | None) -> tuple[Any, ...]:
        position = None if column is None else self.reading.order[column]
        return position, position in self.data.revoked, self.reading.form

    @contextlib.contextmanager
    def refitting(self, name: str, step: Any) -> Iterator[None]:
        """Around scikit-learn's own fit. `random_state=None` draws from NumPy's global generator, so that is lent."""
        self.refitted.append(name)
        # Another process would not have the seed.
        workers = joblib.parallel_config("sequential") if has_unseeded_workers(step) else contextlib.nullcontext()
        with _GLOBAL_GENERATOR, workers, blaming(name, step):
            theirs, start = np.random.get_state(legacy=False), _position(self._generator.get_state(legacy=False))
            np.random.set_state(self._generator.get_state(legacy=False))
            try:
                yield
            finally:
                self._generator.set_state(np.random.get_state(legacy=False))
                np.random.set_state(theirs)
        if self.random or _position(self._generator.get_state(legacy=False)) != start:
            self.random.append(step)

    @cached_property
    def _generator(self) -> np.random.RandomState:
        """One stream for all the steps, as in one `fit`, so that they draw the same however they are grouped."""
        return np.random.RandomState(np.random.MT19937(self.seed))


@contextlib.contextmanager
def blaming(name: str, step: Any) -> Iterator[None]:
    try:
        yield
    except (UnlearningError, MemoryError):
        raise
    except Exception as error:  # a step may fail in any way
        raise UnsupportedError(
            f"The step {name!r}, a {type(step).__name__}, cannot be fitted on these rows: {str(error).strip()} "
            "Nothing has changed. Correct the rows, or fit the pipeline again with settings that suit them."
        ) from error


def _position(state: Any) -> tuple[bytes, int]:
    return state["state"]["key"].tobytes(), state["state"]["pos"]
