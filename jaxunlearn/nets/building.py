"""From a module class to a `Model` with fresh weights."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxunlearn.core.errors import InputError, require_count
from jaxunlearn.core.limits import MOST_WIDTH, require_memory
from jaxunlearn.core.models.losses import Loss
from jaxunlearn.core.models.model import Model

_DTYPES = ("float32", "bfloat16", "float64")
_MOST_LAYERS, _MOST_WEIGHTS = 1000, 2**31 - 1


def build(
    network: Callable[..., nnx.Module], *settings: Any, key: jax.Array, dtype: DTypeLike, loss: Loss | None = None
) -> Model:
    """`network(*settings, dtype, rngs)`, initialised by one compiled program that later builds reuse."""
    graph, state = _initialised(network, settings, _float_type(dtype), _typed_key(key))
    return Model.from_nnx(nnx.merge(graph, state), loss=loss)


def counts(name: str, values: Any, *, fewest: int) -> tuple[int, ...]:
    """A checked list of layer sizes."""
    sizes = (
        tuple(islice(values, _MOST_LAYERS + 1)) if isinstance(values, Iterable) and not isinstance(values, str) else ()
    )
    if len(sizes) < fewest:
        raise InputError(f"{name} must be a list of at least {fewest} layer sizes, not {values!r}.")
    if len(sizes) > _MOST_LAYERS:
        raise InputError(f"{name} lists more layers than the limit of {_MOST_LAYERS:,}.")
    for size in sizes:
        require_size(f"Each of {name}", size)
    return tuple(map(int, sizes))


def require_size(name: str, value: Any, *, least: int = 1) -> None:
    require_count(name, value, least=least, most=MOST_WIDTH)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _initialised(network: Callable[..., nnx.Module], settings: tuple[Any, ...], dtype: np.dtype, key: jax.Array) -> Any:
    weights_key, dropout_key = jax.random.split(key)
    module = network(*settings, dtype, nnx.Rngs(dropout_key))
    # This is a trace, so nothing has been allocated yet.
    weights = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(module, nnx.Param)))
    require_count("The network's number of weights", weights, most=_MOST_WEIGHTS)
    require_memory(f"Drawing {weights:,} weights", weights * (4 + dtype.itemsize), "Build a smaller network.")
    layers = [layer for _, layer in nnx.iter_graph(module) if isinstance(layer, nnx.Conv | nnx.Linear)]
    ends = np.cumsum([layer.kernel.size for layer in layers])
    # One draw for all, as each takes long to compile; and uniform, as normal draws differ between JAX versions.
    noise = jax.random.uniform(weights_key, (int(ends[-1]),), jnp.float32, -1, 1)
    for layer, part in zip(layers, jnp.split(noise, ends[:-1]), strict=True):
        shape = layer.kernel.shape
        # He et al. (2015) for convolutions; Flax's own variance for dense layers.
        variance = (2 if isinstance(layer, nnx.Conv) else 1) / math.prod(shape[:-1])
        layer.kernel[...] = (math.sqrt(3 * variance) * part).reshape(shape).astype(dtype)
    return nnx.split(module)


def _typed_key(key: Any) -> jax.Array:
    if isinstance(key, jax.Array | np.ndarray):
        if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ():
            return jnp.asarray(key)
        if key.dtype == np.uint32 and key.shape == (2,):
            return jax.random.wrap_key_data(jnp.asarray(key), impl="threefry2x32")
    raise InputError(f"key must be one JAX key, not {key!r}. Make one with jax.random.key(seed).")


def _float_type(dtype: Any) -> np.dtype:
    try:
        found = None if dtype is None else jnp.dtype(dtype)
    except TypeError:
        found = None
    if found is None or found.name not in _DTYPES:
        raise InputError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}.")
    if jax.dtypes.canonicalize_dtype(found) != found:
        raise InputError("dtype is float64, which JAX would narrow to float32. Build under jax.enable_x64(True).")
    return found
