"""Each hot kernel's share of this machine's measured matrix-product rate.

A kernel is called bound by memory if moving the least bytes that it must, at the measured rate of reading, takes
longer than its arithmetic would at the measured rate of products.

Run: python -m benchmarks.kernels
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxunlearn as ju
from benchmarks import flops, generated
from benchmarks.lm_random import random_model
from benchmarks.lm_step import ascent
from benchmarks.record import arguments, record
from benchmarks.training_step import ADAM, MLP, SGD, images, our_loop, table
from jaxunlearn.curvature.convex.rows.device import in_float64
from jaxunlearn.experiment.timing import measure
from jaxunlearn.linear.model import design_of, objective_of, theta_of


class Sizes(NamedTuple):
    product_sides: tuple[int, ...]
    read_bytes: int
    linear: tuple[int, int]
    resnet: tuple[int, int, int]  # width, batch, steps
    mlp_steps: int
    hvp: tuple[int, int]  # width, rows
    lm: tuple[int, int, int]  # width, layers, vocabulary
    tokens: tuple[int, int]


SIZES = {
    "smoke": Sizes((256,), 2**24, (2000, 50), (4, 8, 1), 20, (32, 64), (32, 1, 128), (2, 32)),
    "two-core": Sizes((1024, 2048), 2**29, (100_000, 200), (64, 128, 4), 2000, (1024, 1024), (768, 2, 8192), (4, 200)),
    "accelerator": Sizes(
        (4096, 8192), 2**31, (1_000_000, 500), (64, 512, 50), 10_000, (4096, 8192), (768, 12, 50_257), (32, 200)
    ),
}


class Kernel(NamedTuple):
    """`flops` and `least_bytes` are for one of the `steps` that a call takes."""

    name: str
    shape: str
    dtype: str
    flops: int
    least_bytes: int
    call: Callable[[int], Any]
    steps: int = 1


def product_rate(dtype: str, sides: tuple[int, ...], repeats: int) -> dict[str, Any]:
    """The best that any size reaches in any call, at JAX's default precision, which the kernels use too."""
    rng, product = np.random.default_rng(0), jax.jit(jnp.matmul)
    with jax.enable_x64(dtype == "float64"):
        squares = {str(side): jnp.asarray(rng.standard_normal((side, side), np.float32), dtype) for side in sides}
        calls = {side: partial(lambda x, _: product(x, x), square) for side, square in squares.items()}
        timings = measure(calls, repeats=repeats)
    return {
        "flops_per_second": max(2 * int(side) ** 3 / timing.spread[0] for side, timing in timings.items()),
        "seconds_by_side": {side: timing.as_json() for side, timing in timings.items()},
    }


def read_rate(size: int, repeats: int) -> dict[str, Any]:
    """The quicker of two ways to read an array, since which one XLA compiles well depends on the device."""
    x, vector = jnp.ones((size // 4096, 1024), jnp.float32), jnp.ones(1024, jnp.float32)
    total, product = jax.jit(jnp.sum), jax.jit(jnp.matmul)
    timings = measure({"sum": lambda _: total(x), "product": lambda _: product(x, vector)}, repeats=repeats)
    return {
        "bytes_per_second": x.nbytes / min(timing.spread[0] for timing in timings.values()),
        "seconds": {name: timing.as_json() for name, timing in timings.items()},
    }


def linear(rows: int, features: int) -> Iterator[Kernel]:
    data = generated.logistic(rows, features)
    model = ju.linear.fit(data)
    objective = in_float64(lambda: objective_of(model, data, design_of(model, data)))()
    shape, cells = f"{rows:,} × {features}", rows * features
    gradient, hessian = (in_float64(each) for each in (objective.loss, objective.hessian))
    yield Kernel("Dense linear gradient", shape, "float64", 4 * cells, 8 * cells, lambda _: gradient(theta_of(model)))
    yield Kernel(
        "Dense linear Hessian", shape, "float64", 2 * cells * features, 8 * cells, lambda _: hessian(theta_of(model))
    )


def steps(sizes: Sizes) -> Iterator[Kernel]:
    """A step reads and writes at least the weights and the optimiser's moments."""
    (width, batch, count), key = sizes.resnet, jax.random.key(0)
    resnet, mlp = ju.nets.resnet18(10, key=key, width=width), ju.nets.mlp(MLP, key=key)
    first = our_loop(resnet, SGD, *images(count * batch), batch)
    shape, moved = f"width {width}, {batch} × 32×32, SGD", 16 * generated.parameters(resnet)
    yield Kernel(
        "ResNet-18 step", shape, "float32", flops.resnet18_step(width, batch), moved, lambda _: first.train(1), count
    )
    second = our_loop(mlp, ADAM, *table(sizes.mlp_steps * 64), 64)
    shape, moved = f"{'-'.join(map(str, MLP))}, batch 64, Adam", 24 * generated.parameters(mlp)
    yield Kernel(
        "MLP step", shape, "float32", flops.mlp_step(MLP, 64), moved, lambda _: second.train(1), sizes.mlp_steps
    )


def hvp_of(model: ju.Model) -> Any:
    def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return model.loss(model.apply(params, model.state, x)[0], y).mean()

    return jax.jit(partial(ju.curvature.hvp, loss))


def hvp(width: int, rows: int) -> Iterator[Kernel]:
    sizes = (MLP[0], width, width, MLP[-1])
    model = ju.nets.mlp(sizes, key=jax.random.key(0))
    product, (x, y) = hvp_of(model), jax.device_put(table(rows))
    shape, moved = f"MLP {'-'.join(map(str, sizes))}, {rows:,} rows", 12 * generated.parameters(model) + x.nbytes
    call = partial(product, model.params, model.params, x, y)
    yield Kernel("Hessian-vector product", shape, "float32", flops.mlp_hvp(sizes, rows), moved, lambda _: call())


def language(sizes: Sizes) -> Iterator[Kernel]:
    (width, layers, vocabulary), (rows, length) = sizes.lm, sizes.tokens
    model = random_model(width=width, layers=layers, vocabulary=vocabulary, context=length)
    tokens = np.random.default_rng(0).integers(vocabulary, size=sizes.tokens)
    data, weights = ju.lm.dataset(model, tokens), generated.parameters(model)
    shape = f"width {width}, depth {layers}, {vocabulary:,} symbols, {rows} × {length} tokens"
    forward, score = flops.decoder_forward(model.config, rows, length), partial(ju.lm.perplexity, model, data)
    yield Kernel("Language-model forward pass", shape, "float32", forward, 4 * weights, lambda _: score())
    yield Kernel("Language-model step", shape, "float32", 3 * forward, 24 * weights, ascent(model, data))


def measured(kernel: Kernel, products: float, reading: float, repeats: int) -> dict[str, Any]:
    timing = measure({kernel.name: kernel.call}, repeats=repeats)[kernel.name]
    if not all(math.isfinite(np.sum(leaf)) for leaf in jax.tree.leaves(timing.value) if leaf is not None):
        raise SystemExit(f"{kernel.name} gave a value that is not finite, so its time means nothing.")
    seconds, arithmetic, memory = timing.median / kernel.steps, kernel.flops / products, kernel.least_bytes / reading
    print(f"{kernel.name}: {seconds * 1e3:.3g} ms, {arithmetic / seconds:.0%} of the {kernel.dtype} rate", flush=True)
    return {name: value for name, value in kernel._asdict().items() if name != "call"} | {
        "calls": timing.as_json(),
        "seconds": seconds,
        "share": arithmetic / seconds,
        "share_of_reading": memory / seconds,
        "bound_by": "memory" if memory > arithmetic else "arithmetic",
    }


def main() -> None:
    parser = arguments(__doc__, "kernels", repeats=3)
    parser.add_argument("--size", choices=SIZES, default="two-core")
    args = parser.parse_args()
    sizes = SIZES[args.size]
    dtypes = ["float32", "float64", *([] if jax.default_backend() == "cpu" else ["bfloat16"])]
    products = {dtype: product_rate(dtype, sizes.product_sides, 3 * args.repeats) for dtype in dtypes}
    reading = read_rate(sizes.read_bytes, 3 * args.repeats)
    kernels = [
        measured(kernel, products[kernel.dtype]["flops_per_second"], reading["bytes_per_second"], args.repeats)
        for group in (linear(*sizes.linear), steps(sizes), hvp(*sizes.hvp), language(sizes))
        for kernel in group
    ]
    record(args.out, {"products": products, "reading": reading, "kernels": kernels})


if __name__ == "__main__":
    main()
