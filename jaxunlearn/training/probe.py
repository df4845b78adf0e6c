"""A few numbers that say what a recipe computes. Unlike a fingerprint, they can be compared across versions.

They come from made-up rows and gradients, so they hold nothing of the data. The network and the optimiser are probed
apart, since an optimiser such as Adam would magnify the rounding of a real gradient. Stored ensembles depend on the
constants here.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxunlearn.core.data.hashing import mix, scrambled
from jaxunlearn.core.models import frozen
from jaxunlearn.core.models.model import Model, PyTree, precision_scope
from jaxunlearn.training.feed import Rows
from jaxunlearn.training.loop import Descent, Signature, optimizer_step, widened

# For each part of the recipe, some sketches. A sketch is a length and a few projections, or None if not finite.
Probe: TypeAlias = Mapping[str, list[list[float] | None]]

# The step numbers at which the optimiser is asked for an update, up to near the end of a schedule of 700,001 steps.
_COUNTS = np.concatenate([np.arange(8), np.geomspace(10, 650_000, 24).round()]).astype(np.int32)
# The gradient's size at each. At 0 only weight decay acts, small ones show an epsilon, and large ones a clip.
_SIZES = np.concatenate([[0], np.geomspace(1e-9, 1e2, len(_COUNTS) - 1)]).astype(np.float32)
_ROWS = 8
# Relative. An accelerator multiplies matrices with 10 bits or fewer, and an optimiser has none to multiply.
_TOLERANCES = {"optimiser": 1e-3, "network": 2e-2}


def probe(descent: Descent, model: Model, like: Rows, *, network: bool = True) -> Probe:
    """Of training `model` on batches with the row shapes and dtypes of `like`."""
    with precision_scope(model), jax.set_mesh(None):
        params = widened(model.params)
        found = {"optimiser": _updates(descent, params)}
        if network:
            x, y = jax.tree.map(_made_up, (like.x, like.y))
            rows = Rows(x, y, np.full(_ROWS, 1 / _ROWS, like.weights.dtype))
            found["network"] = _gradient(descent, Signature.of(model), params, model.state, rows)
    return {
        part: [each.tolist() if np.isfinite(each).all() else None for each in np.asarray(sketches, np.float64)]
        for part, sketches in found.items()
    }


def differing(then: Probe, now: Probe, slack: float = 1.0) -> str | None:
    """The first part of the two recipes that differs by more than rounding. `slack` widens that of the network."""
    for part in sorted(then.keys() & now.keys()):
        tolerance = _TOLERANCES[part] * (slack if part == "network" else 1)
        for a, b in zip(then[part], now[part], strict=True):
            if a is None or b is None:
                if a is not b:
                    return part
            elif np.abs(np.subtract(a, b)).max() > tolerance * max(a[0], b[0]):
                return part
    return None


@partial(jax.jit, static_argnums=(0, 1))
def _gradient(descent: Descent, signature: Signature, params: PyTree, state: PyTree, rows: Rows) -> jax.Array:
    def loss(params: PyTree) -> tuple[jax.Array, PyTree]:
        return descent.objective(signature.model(jax.tree.leaves(params), state), (rows,), jax.random.key(0), None)

    (value, after), gradient = jax.value_and_grad(loss, has_aux=True)(params)
    pairs = zip(*(float_leaves(frozen.hollow(each)) for each in (after, state)), strict=True)
    moved = [new.astype(jnp.float32) - old.astype(jnp.float32) for new, old in pairs]
    return jnp.stack([_sketch(value), _sketch(gradient), _sketch(moved)])


@partial(jax.jit, static_argnums=0)
def _updates(descent: Descent, params: PyTree) -> jax.Array:
    def step(state: PyTree, given: tuple[Any, Any]) -> tuple[PyTree, jax.Array]:
        count, size = given

        def counted(path: Any, leaf: Any) -> Any:
            is_count = jax.tree_util.keystr(path).endswith(".count")
            return jnp.full_like(leaf, count) if is_count else leaf

        def made_up(leaf: jax.Array) -> jax.Array:
            return (size * (_signs(leaf.size, count + 8) + 0.5)).astype(leaf.dtype).reshape(leaf.shape)

        state = jax.tree.map_with_path(counted, state)
        gradient, loss = jax.tree.map(made_up, params), partial(optax.tree.norm, squared=True)
        updates, state = optimizer_step(descent.optimizer, gradient, state, params, loss(params), loss)
        return state, _sketch(updates)

    return jax.lax.scan(step, descent.optimizer.init(params), (_COUNTS, _SIZES))[1]


def _sketch(tree: PyTree) -> jax.Array:
    """A projection on random signs differs between two vectors by about their distance."""
    values = jnp.concatenate([leaf.ravel().astype(jnp.float32) for leaf in float_leaves((jnp.zeros(1), tree))])
    projections = jax.vmap(lambda salt: (values * _signs(values.size, salt)).sum())(jnp.arange(3))
    return jnp.append(jnp.sqrt((values**2).sum()), projections)


def float_leaves(tree: PyTree) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]


def _signs(count: int, salt: jax.Array) -> jax.Array:
    bits = scrambled(jnp.arange(count, dtype=jnp.uint32) + (salt.astype(jnp.uint32) + 1) * np.uint32(0x9E3779B9))
    return jnp.where(bits >> 31 == 1, np.float32(1), np.float32(-1))


def _made_up(like: np.ndarray) -> np.ndarray:
    """Values that nearly any network takes: between 0 and 1, or pixels. Integers may be labels or indices."""
    shape = (_ROWS, *like.shape[1:])
    uniform = (mix(mix(np.arange(1, np.prod(shape) + 1, dtype=np.uint64))) >> np.uint64(40)).reshape(shape) / 2**24
    if like.dtype.kind in "biu":
        uniform = np.floor(uniform * (256 if like.dtype == np.uint8 and like.ndim > 2 else 2))
    return uniform.astype(like.dtype)
