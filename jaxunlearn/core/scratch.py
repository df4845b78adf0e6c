"""Whether a retrain really was from scratch, as far as that can be seen."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core import shards
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.fingerprint import Fingerprint
from jaxunlearn.core.data.hashing import hash_weights
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.method import Outcome
from jaxunlearn.core.models import frozen, jaxprs
from jaxunlearn.core.models.model import Model, precision_scope, sample_inputs
from jaxunlearn.core.models.on_mesh import placed

_WARM_START = (
    "The trainer starts from the weights of the model that saw the rows, so it does not retrain. Make the recipe's "
    "build(key) return fresh weights."
)
_USE_GIVEN_ROWS = "Train on the Dataset that the trainer is given."
# The correlation of independent draws, in standard errors, is above this twice in a billion.
_BEYOND_CHANCE = 6


@runtime_checkable
class Stored(Protocol):
    """A model of several networks that keeps itself in a folder, which its requests change: a SISA ensemble.

    Its networks are `member(shard)` for each shard in `active`.
    """

    def own_rows(self, data: Dataset, earlier_size: int) -> Dataset | None:
        """The rows of `data` that it holds now, if it was loaded and its training set once had that size."""

    def replaced_by(self, retrain: Callable[[], Outcome], change: Change, *, commit: bool, by_recipe: bool) -> Outcome:
        """What `retrain` gives, made to take its place in its folder. If that cannot be, it raises early."""


class Watch:
    """Sees the initial weights and the rows of each recipe that trains while it is active."""

    def __init__(self, old: Model, change: Change) -> None:
        self.old, self._change = old, change
        self._old_weights = {hash_weights(each.params) for each in _networks(old) if jax.tree.leaves(each.params)}
        self._old_arrays: set[bytes] | None = None
        self._inherited: set[bytes] = set()
        self._clean: set[Fingerprint] = set()
        self.start: Model | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _watch.set(self)
        try:
            yield
        finally:
            _watch.reset(token)

    def require_retrained(self, new: Model) -> None:
        # One that was made by `old.replace` has the old model's record, which says nothing of its weights.
        borrowed = new.history is self.old.history
        rows, after = None if borrowed else new.history.trained_on, self._change.after.fingerprint
        # Our own training may end where the old one did, as when the rows had no weight.
        if rows != after and any(hash_weights(each.params) in self._old_weights for each in _networks(new)):
            raise InputError("The trainer returned the weights of the model that saw the rows. Train a new one.")
        unvetted = rows is not None and rows != after and rows not in self._clean
        if rows is not None and unvetted and (rows == self._change.before.fingerprint or rows.rows > after.rows):
            raise InputError(
                f"The trainer's model was trained on {rows.rows:,} rows that are not the {after.rows:,} left by the "
                f"request. {_USE_GIVEN_ROWS}"
            )
        if len(self._change.added) and rows != after and rows in self._without_additions:
            raise InputError(f"The trainer's model was trained without the added rows. {_USE_GIVEN_ROWS}")
        if not borrowed and new.guarantee is not None and new.guarantee.kind != "exact":
            raise InputError(f"The trainer returned a model that unlearned ({new.guarantee}). Train a new one.")
        # Frozen weights are shared by every model of a recipe. Those that training moves had been trained before too.
        if self._inherited and self._inherited - _arrays(new):
            raise InputError(_WARM_START)

    @property
    def _without_additions(self) -> tuple[Fingerprint, ...]:
        after = self._change.after
        return self._change.before.fingerprint, after[: len(after) - len(self._change.added)].fingerprint

    def require_no_old_constants(self, found: set[bytes], arrays: Sequence[np.ndarray]) -> None:
        """`found` are the forward pass's `constants`, and `arrays` are those of the whole training step."""
        found = found | set(map(hash_weights, _varied(list(arrays))))
        if found and found & _arrays(self.old):
            raise InputError(
                "The recipe closes over weights of the model that saw the rows, so it does not retrain. Make "
                "build(key) return a model that uses none of them, and keep them out of the loss and the optimizer."
            )

    def see_start(self, start: Model) -> None:
        if hash_weights(start.params) in self._old_weights:
            raise InputError(_WARM_START)
        # An earlier stage of the old model's training, on the same rows.
        before, after = self._change.before, self._change.after
        if start.trained_by is not None and start.history.trained_on == before.fingerprint != after.fingerprint:
            raise InputError(_WARM_START)
        require_untuned(start, self._change.forget)
        # The old weights as a frozen base would pass for ones that no training moves.
        base = set(map(hash_weights, _varied(frozen.parts(start.state))))
        if base and base <= {hash_weights(array) for each in _networks(self.old) for array in _varied(each.params)}:
            raise InputError(_WARM_START)
        if self._old_arrays is None:
            self._old_arrays = _arrays(self.old)
        self._inherited |= _arrays(start) & self._old_arrays
        self.start = start

    def see_rows(self, data: Dataset) -> None:
        if data.fingerprint != self._change.after.fingerprint:
            own, gone, left = (rows.row_hashes for rows in (data, self._change.forget, self._change.after))
            if (found := np.isin(own, np.setdiff1d(gone, left))).any():
                raise InputError(
                    f"The trainer trains on rows of the request, with ids {listed(data.ids[found])}. {_USE_GIVEN_ROWS}"
                )
        self._clean.add(data.fingerprint)


# A user's function may call `train` or `fit` with a recipe that `Retrain` never gets to see.
_watch: ContextVar[Watch | None] = ContextVar("watch", default=None)
_trial = ContextVar("trial", default=False)
_afresh = ContextVar("afresh", default=False)


def initial_model(recipe: Any, key: jax.Array) -> Model:
    """What the recipe builds. During a retrain, weights that are the old model's are refused."""
    if not isinstance(start := recipe.build(key), Model):
        raise InputError(f"build returned {type(start).__name__}, not a Model. Wrap it with ju.Model.from_nnx.")
    if (watch := _watch.get()) is not None:
        watch.see_start(start)
    return start


def require_untuned(start: Model, rows: Dataset) -> None:
    """Refuse a language model that was fine-tuned here, unless that was provably on none of these rows."""
    if not (start.is_language and start.history.tunings and len(rows)):
        return
    known = [tuning.each for tuning in start.history.tunings]
    if any(each is None for each in known):
        raise InputError(
            "The recipe starts from a model that was fine-tuned on rows that cannot be told from these, so training "
            "again may leave them in it. Start from the pretrained model. Or, if `old` is all that it was tuned on, "
            "start from base.trained_on(old)."
        )
    seen = np.concatenate([each.values[each.selection.rows] for each in known if each])
    own = rows.fingerprint.each
    if own is None or np.isin(own.values[own.selection.rows], seen).any():
        raise InputError(
            "The recipe starts from a model that was itself fine-tuned on some of these rows, so training again would "
            "leave them in it. Start from the pretrained model."
        )


def check_rows(data: Dataset) -> None:
    """During a retrain, refuse rows that the request removed."""
    if (watch := _watch.get()) is not None:
        watch.see_rows(data)


@contextlib.contextmanager
def trial(*, active: bool = True) -> Iterator[None]:
    """A user's function that runs in here may be the one that stored their model, which it must not replace.

    No request in here is committed either.
    """
    token = _trial.set(active or _trial.get())
    try:
        yield
    finally:
        _trial.reset(token)


def is_trial() -> bool:
    return _trial.get()


@contextlib.contextmanager
def afresh() -> Iterator[None]:
    """Training in here is timed, or is a shadow's, so it neither resumes from nor writes to a folder of checkpoints."""
    token = _afresh.set(True)
    try:
        yield
    finally:
        _afresh.reset(token)


def unless_afresh(checkpoints: Any) -> Any:
    return None if _afresh.get() else checkpoints


def being_retrained() -> Model | None:
    """The old model of the retrain that is running, which commits only after its checks."""
    return None if (watch := _watch.get()) is None else watch.old


def constants(model: Model, data: Dataset) -> set[bytes]:
    """Hashes of the arrays that its forward pass closes over, which could be weights from anywhere."""
    with precision_scope(model), placed(model) as own:
        program = jaxprs.forward(own, sample_inputs(model, data))
    arrays = [array for each in program.programs() for array in each.constants.values()]
    floats = [a if shards.is_split(a) else np.asarray(a) for a in arrays if jnp.issubdtype(a.dtype, jnp.floating)]
    return set(map(hash_weights, _varied(floats)))


def related(first: Model, second: Model) -> bool:
    """Whether two initial models, built from different keys, have weights in common: these came from elsewhere."""
    if frozen.parts(first.state):
        return True
    for a, b in zip(_varied(first.params), _varied(second.params), strict=False):
        if a.shape == b.shape:
            if hash_weights(a) == hash_weights(b):
                return True
            pair = np.stack([next(shards.blocks(each)).ravel()[:65_536] for each in (a, b)]).astype(np.float64)
            if pair.std(axis=1).all() and np.abs(np.corrcoef(pair)).min() * np.sqrt(pair.shape[1]) > _BEYOND_CHANCE:
                return True
    return False


def _networks(model: Model) -> list[Model]:
    if not isinstance(model, Stored):
        return [model]
    ensemble: Any = jax.device_get(model)
    return [ensemble.member(shard) for shard in ensemble.active]


def _arrays(model: Model) -> set[bytes]:
    # By identity first, since the networks of an ensemble may share a large base.
    leaves = {id(leaf): leaf for each in _networks(model) for leaf in jax.tree.leaves((each.params, each.state))}
    return set(map(hash_weights, _varied(list(leaves.values()))))


def _varied(tree: Any) -> Iterator[Any]:
    """Its arrays of floats, apart from constants and whole numbers, which tell nothing of their origin."""
    for leaf in jax.tree.leaves(tree):
        at_hand = isinstance(leaf, np.ndarray | jax.Array) and not isinstance(leaf, jax.core.Tracer)
        if at_hand and jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.size:
            array = leaf if shards.is_split(leaf) else np.asarray(leaf)
            with jax.set_mesh(None):
                is_varied = array.min() != array.max() and (array != array.round()).any()
            if is_varied:
                yield array
