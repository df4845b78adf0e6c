"""Gradient descent on any objective. Training and every unlearning method that trains run through here."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from tqdm import tqdm

from jaxunlearn.core.data import batches
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.models import frozen
from jaxunlearn.core.models.frozen import Frozen
from jaxunlearn.core.models.layout import Layout, require_mesh
from jaxunlearn.core.models.model import Model, PyTree
from jaxunlearn.core.models.on_mesh import layout_of
from jaxunlearn.core.models.paths import paths
from jaxunlearn.training.feed import Feed, Rows
from jaxunlearn.training.programs import loops_well

# objective(model, rows, key, given) -> (loss, state), with one Rows for each feed. It must be hashable.
Objective: TypeAlias = Callable[[Model, tuple[Rows, ...], jax.Array, Any], tuple[jax.Array, PyTree]]

_CHUNK_STEPS = 256
_CHUNK_BYTES = 1 << 22


class Carry(NamedTuple):
    # In at least float32, since bfloat16 would round small updates away.
    params: PyTree
    # Without its frozen parts.
    state: PyTree
    optimizer_state: PyTree
    loss: Any


@dataclasses.dataclass(frozen=True)
class Descent:
    """What is compiled. Equal ones share a program, whatever the data, the step count or the rates.

    Attributes:
        trainable: A flag for each leaf of the weights; no gradient is computed for the others.
        lean: Compile for a CPU in half the memory and twice the time.
    """

    objective: Objective
    optimizer: optax.GradientTransformation
    trainable: tuple[bool, ...] | None = None
    lean: bool = False

    def start(self, model: Model) -> Carry:
        require_floats(model)
        return _start(self.optimizer, layout_of(model), model.params, model.state)

    def run(
        self,
        model: Model,
        carry: Carry,
        feeds: Sequence[Feed],
        steps: range,
        *,
        key: jax.Array,
        rates: np.ndarray | None = None,
        given: Any = None,
        mask: PyTree = None,
        bar: tqdm | None = None,
    ) -> Carry:
        """Take the steps with those numbers. `carry` is consumed. For a mesh, the model comes from `placed`.

        Args:
            rates: A factor on the optimiser's update, for each of `steps`.
            given: Arrays for the objective.
            mask: A factor on each weight's update. Where it is zero the weight keeps its bits.
        """
        if not steps:
            return carry
        signature, base = Signature.of(model), frozen.parts(model.state)
        one = tuple(feed.read(steps[:1]) for feed in feeds)
        # With no feed, a step's data is in `given`.
        length = chunk_length(model, one) if feeds else 1
        previous = None
        for span in batches.spans(len(steps), length):
            chunk = steps[span]
            rows = batches.pad(tuple(feed.read(chunk) for feed in feeds), length)
            scales = np.ones(len(chunk)) if rates is None else rates[span]
            scales = batches.pad(scales.astype(np.float32), length)
            work = rows, scales, chunk.start, len(chunk), key, base, given, mask
            carry, done = (_lean_advance() if self.lean else _advance)(self, signature, carry, *work)
            # Staying one chunk ahead overlaps reading with computing, and keeps memory from growing with the steps.
            jax.block_until_ready(previous)
            previous = done
            if bar is not None:
                bar.update(len(chunk))
        return carry


def finished(model: Model, carry: Carry) -> Model:
    """`model` with the carry's weights, in its own dtypes."""
    state = frozen.filled(carry.state, frozen.parts(model.state))
    return model.replace(params=jax.tree.map(_cast, carry.params, model.params), state=state)


def require_floats(model: Model) -> None:
    named = zip(paths(model.params), jax.tree.leaves(model.params), strict=True)
    if others := [path for path, leaf in named if not jnp.issubdtype(jnp.result_type(leaf), jnp.floating)]:
        raise InputError(
            f"Only floats can be trained, but the weights {listed(others)} are not. Keep them out of params."
        )


def require_optimizer(optimizer: Any) -> None:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise InputError(f"optimizer must come from optax, as optax.adam(1e-3) does, not {optimizer!r}.")


def progress_bar(total: int | None, description: str, show: bool) -> tqdm:
    return tqdm(total=total, desc=description, unit="step", disable=not show, leave=False)


def widened(params: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.promote_types(jnp.result_type(leaf), jnp.float32)), params)


def _cast(leaf: Any, like: Any) -> Any:
    return leaf.astype(jnp.result_type(like))


class Signature(NamedTuple):
    """A model without its arrays or its history, neither of which should cause a recompilation."""

    structure: Any
    dtypes: tuple[Any, ...]
    layout: Layout | None

    @classmethod
    def of(cls, model: Model) -> "Signature":
        dtypes = tuple(map(jnp.result_type, jax.tree.leaves(model.params)))
        return cls(jax.tree.structure(model), dtypes, layout_of(model))

    def model(self, params: list[jax.Array], state: PyTree) -> Model:
        cast = [leaf.astype(dtype) for leaf, dtype in zip(params, self.dtypes, strict=True)]
        return jax.tree.unflatten(self.structure, cast + jax.tree.leaves(state))


@partial(jax.jit, static_argnums=(0, 1))
def _start(optimizer: optax.GradientTransformation, layout: Layout | None, params: PyTree, state: PyTree) -> Carry:
    # Copies, because the loop donates its carry.
    params, own = jax.tree.map(jnp.copy, (widened(params), frozen.hollow(state)))
    return _held(Carry(params, own, optimizer.init(params), jnp.zeros((), jnp.float32)), layout, frozen.parts(state))


def _held(carry: Carry, layout: Layout | None, base: Sequence[Frozen]) -> Carry:
    if layout is None:
        return carry
    params, state = layout.held((carry.params, frozen.filled(carry.state, base)))
    return Carry(params, frozen.hollow(state), layout.held_optimizer_state(carry.optimizer_state, params), carry.loss)


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _advance(descent: Descent, signature: Signature, carry: Carry, *arguments: Any) -> tuple[Carry, jax.Array]:
    carry = take_steps(descent, signature, carry, *arguments)
    return carry, carry.loss + 0


@cache
def _lean_advance() -> Any:
    """XLA's newer emitters hold over a megabyte for each kernel until all are done. A release may have no others."""
    options = {"xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return _advance
    return jax.jit(inspect.unwrap(_advance), static_argnums=(0, 1), donate_argnums=2, compiler_options=options)


def take_steps(
    descent: Descent,
    signature: Signature,
    carry: Carry,
    rows: tuple[Rows, ...],
    scales: jax.Array,
    first: int | jax.Array,
    count: int | jax.Array,
    key: jax.Array,
    base: Sequence[Frozen] = (),
    given: Any = None,
    mask: PyTree = None,
) -> Carry:
    """The loop itself, pure: `count` steps, numbered from `first`. A chunk of one batch always takes its step."""
    trainable = descent.trainable or (True,) * len(signature.dtypes)

    def step(turn: Any, carry: Carry) -> Carry:
        def loss(params: PyTree) -> tuple[jax.Array, PyTree]:
            pairs = zip(jax.tree.leaves(params), trainable, strict=True)
            model = signature.model(
                [leaf if free else jax.lax.stop_gradient(leaf) for leaf, free in pairs],
                frozen.filled(carry.state, base),
            )
            return descent.objective(model, batches.take(rows, turn), jax.random.fold_in(key, first + turn), given)

        (value, state), gradient = jax.value_and_grad(loss, has_aux=True)(carry.params)
        updates, optimizer_state = optimizer_step(
            descent.optimizer, gradient, carry.optimizer_state, carry.params, value, lambda params: loss(params)[0]
        )
        old, structure = jax.tree.flatten(carry.params)
        factors = [None] * len(old) if mask is None else jax.tree.leaves(mask)
        # Not optax.freeze, whose zero update would turn -0.0 into 0.0.
        params = [
            _moved(leaf, scales[turn] * update, factor) if free else leaf
            for leaf, update, factor, free in zip(old, jax.tree.leaves(updates), factors, trainable, strict=True)
        ]
        state = frozen.hollow(state)
        state = jax.tree.map(lambda new, old: new if new.dtype == old.dtype else _cast(new, old), state, carry.state)
        moved = Carry(jax.tree.unflatten(structure, params), state, optimizer_state, value.astype(jnp.float32))
        return _held(moved, signature.layout, base)

    return step(0, carry) if len(scales) == 1 else jax.lax.fori_loop(0, count, step, carry)


def optimizer_step(
    optimizer: Any, gradient: PyTree, state: PyTree, params: PyTree, value: jax.Array, loss: Callable[[PyTree], Any]
) -> tuple[PyTree, PyTree]:
    """Its updates and its state. One that takes extra arguments, such as a line search, gets the loss too."""
    extra = {"value": value, "grad": gradient, "value_fn": loss}
    named = inspect.signature(optimizer.update).parameters
    if not any(each.kind == each.VAR_KEYWORD for each in named.values()):
        extra = {name: extra[name] for name in extra if name in list(named)[3:]}
    remedy = "It gets the batch's mean gradient, its state, the weights, and `value`, `grad` and `value_fn`."
    try:
        updates, state = optimizer.update(gradient, state, params, **extra)
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(f"The optimizer cannot take a step: {error}. {remedy}") from error
    # One that averages over a row axis, as DP-SGD does, would be broadcast in silence.
    if list(map(jnp.shape, jax.tree.leaves(updates))) != list(map(jnp.shape, jax.tree.leaves(params))):
        raise InputError(f"The optimizer's updates do not have the shapes of the weights. {remedy}")
    return updates, state


def _moved(leaf: jax.Array, update: jax.Array, factor: jax.Array | None) -> Any:
    if factor is None:
        return optax.apply_updates(leaf, update)
    return jnp.where(factor != 0, optax.apply_updates(leaf, factor * update), leaf)


def chunk_length(model: Model, rows: tuple[Rows, ...], models: int = 1) -> int:
    """Steps in one compiled loop, which spares a small model the cost of dispatching each."""
    if model.reader is not None or model.is_language or not loops_well(model, batches.take(rows[0].x, 0)):
        return 1
    # Wider programs get larger chunks, or each would hold too few steps to pay for its dispatch.
    step_bytes = min(models, 4) * sum(leaf.nbytes for leaf in jax.tree.leaves(rows))
    return int(np.clip(_CHUNK_BYTES // step_bytes, 1, _CHUNK_STEPS))


def flat_mesh(mesh: Mesh, axis: str) -> Mesh:
    """One automatic axis over all devices, whatever the names and types of the user's axes."""
    require_mesh(mesh)
    return Mesh(mesh.devices.ravel(), (axis,))
