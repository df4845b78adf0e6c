"""The time of one step of `ju.train` beside PyTorch and a plain jitted loop, and its memory as the steps add up.

Each figure is a whole warm call divided by its steps, so it includes shuffling and feeding but neither compiling nor
building the model. It needs PyTorch: `pip install torch`.
"""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import jaxunlearn as ju
from benchmarks.record import RESULTS, against, peak_bytes, record
from jaxunlearn import nets
from jaxunlearn.experiment.timing import measure

# Trains for that many epochs.
Trainer = Callable[[int], Any]

MLP = (108, 64, 64, 2)
SGD = optax.sgd(0.01, momentum=0.9)
ADAM = optax.adam(1e-3)


class OwnNetwork(nnx.Module):
    """What a user would write, with Flax's own convolution and pooling."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.convs = nnx.List([nnx.Conv(a, b, (3, 3), rngs=rngs) for a, b in [(3, 32), (32, 64), (64, 128)]])
        self.output = nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x / 127.5 - 1
        for conv in self.convs:
            x = nnx.max_pool(nnx.relu(conv(x)), (2, 2), (2, 2))
        return self.output(x.mean((1, 2)))


def images(rows: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.integers(0, 256, (rows, 32, 32, 3), np.uint8), rng.integers(0, 10, rows)


def table(rows: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.standard_normal((rows, MLP[0]), np.float32), rng.integers(0, 2, rows)


def our_loop(model: ju.Model, optimizer: Any, x: np.ndarray, y: np.ndarray, batch: int) -> Trainer:
    data = ju.Dataset(x, y)
    return lambda epochs: ju.train(ju.Recipe(lambda key: model, optimizer, epochs=epochs, batch_size=batch), data)


def plain_loop(module: nnx.Module, x: np.ndarray, y: np.ndarray, batch: int) -> Trainer:
    graph, initial = nnx.split(module)

    def loss(params: Any, x: Any, y: Any) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(nnx.merge(graph, params)(x), y).mean()

    @jax.jit
    def step(params: Any, state: Any, x: Any, y: Any) -> Any:
        updates, state = SGD.update(jax.grad(loss)(params, x, y), state)
        return optax.apply_updates(params, updates), state

    def run(epochs: int) -> Any:
        params, state, rng = initial, SGD.init(initial), np.random.default_rng(0)
        for _ in range(epochs):
            for rows in rng.permutation(len(x)).reshape(-1, batch):
                params, state = step(params, state, x[rows], y[rows])
        return params

    return run


def compare(
    name: str, trainers: dict[str, Trainer], *, epochs: int, steps: int, repeats: int, must: float, aim: float
) -> dict[str, Any]:
    """Time `epochs` of `steps` each, and set "jaxunlearn" against the quickest of the others."""
    calls = {label: partial(lambda train, _: train(epochs), train) for label, train in trainers.items()}
    timings = measure(calls, repeats=repeats)
    seconds = {label: timing.median / (epochs * steps) for label, timing in timings.items()}
    print(", ".join(f"{label} {value * 1e3:.3g} ms" for label, value in seconds.items()))
    peer = min(value for label, value in seconds.items() if label != "jaxunlearn")
    return {
        **against(name, peer / seconds["jaxunlearn"], must, aim),
        "seconds_per_step": seconds,
        "steps_per_call": epochs * steps,
        "calls": {label: timing.as_json() for label, timing in timings.items()},
    }


def speeds(repeats: int) -> list[dict[str, Any]]:
    # Imported late, to keep it out of the memory figures.
    from benchmarks import torch_peers

    key, pictures, rows = jax.random.key(0), images(6 * 128), table(500 * 64)
    resnet = {
        "jaxunlearn": our_loop(nets.resnet18(10, key=key), SGD, *pictures, 128),
        "torch": torch_peers.resnet_steps(*pictures, 128, channels_last=False),
        "torch_channels_last": torch_peers.resnet_steps(*pictures, 128, channels_last=True),
    }
    mlp = {
        "jaxunlearn": our_loop(nets.mlp(MLP, key=key), ADAM, *rows, 64),
        "torch": torch_peers.mlp_steps(MLP, *rows, 64, fused=False),
        "torch_fused_adam": torch_peers.mlp_steps(MLP, *rows, 64, fused=True),
    }
    module = OwnNetwork(nnx.Rngs(0))
    own = {
        "jaxunlearn": our_loop(ju.Model.from_nnx(module), SGD, *pictures, 128),
        "plain_jit": plain_loop(module, *pictures, 128),
    }
    return [
        compare("ResNet-18", resnet, epochs=1, steps=6, repeats=repeats, must=1.3, aim=2),
        compare("MLP", mlp, epochs=4, steps=500, repeats=repeats, must=4, aim=8),
        compare("A user's own nnx.Conv network", own, epochs=1, steps=6, repeats=repeats, must=1, aim=1),
    ]


def memory(name: str) -> dict[str, Any]:
    """Peak memory of this process after a short run, and after one ten times as long."""
    key = jax.random.key(0)
    if name == "mlp":
        train, steps = our_loop(nets.mlp(MLP, key=key), ADAM, *table(4000 * 64), 64), 4000
    else:
        train, steps = our_loop(nets.cnn(10, key=key, widths=(8, 16)), SGD, *images(100 * 8), 8), 100
    peaks = {}
    for epochs in (1, 10):
        jax.block_until_ready(train(epochs))
        peaks[epochs * steps] = peak_bytes()
    print(f"Peak memory, {name}: " + ", ".join(f"{peak / 1e6:.0f} MB at {n:,} steps" for n, peak in peaks.items()))
    return {"name": name, "steps": list(peaks), "peak_bytes": list(peaks.values())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, default=RESULTS / "training_step.json")
    args = parser.parse_args()
    if find_spec("torch") is None:
        parser.error("PyTorch is not installed. Run: pip install torch")
    if jax.default_backend() != "cpu":
        parser.error(f"PyTorch would run on the CPU and JAX on the {jax.default_backend()}. Set JAX_PLATFORMS=cpu.")
    peaks = []
    for name in ("mlp", "cnn"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peaks.append(pool.submit(memory, name).result())
    record(args.out, {"speed": speeds(args.repeats), "memory": peaks}, "torch")


if __name__ == "__main__":
    main()
