"""The time of one step of `ju.train` beside PyTorch and a plain jitted loop, and its memory as the steps add up.

Each figure is a whole warm call divided by its steps, so it includes shuffling and feeding but neither compiling nor
building the model. PyTorch (`make peers`) runs on the device that JAX uses.

Run: python -m benchmarks.training_step [--dtype bfloat16] [--modes eager compiled]
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx

import jaxunlearn as ju
from benchmarks import needs
from benchmarks.duel import accuracy
from benchmarks.record import against, alone, arguments, peak_bytes, positive, record
from jaxunlearn import nets
from jaxunlearn.experiment.timing import measure

MLP = (108, 64, 64, 2)
SGD = optax.sgd(0.01, momentum=0.9)
ADAM = optax.adam(1e-3)


class Trainer(NamedTuple):
    """`train(epochs)` starts from the initial weights, and `accuracy` scores its value on the training rows."""

    train: Callable[[int], Any]
    accuracy: Callable[[Any], float]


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
    """Noise with a tint for each class, so that a loop that does not learn shows in its accuracy."""
    rng = np.random.default_rng(0)
    tints, labels = rng.integers(0, 128, (10, 1, 1, 3), np.uint8), rng.integers(0, 10, rows)
    return rng.integers(0, 128, (rows, 32, 32, 3), np.uint8) + tints[labels], labels


def table(rows: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, MLP[0]), np.float32)
    return x, (x[:, :4].sum(axis=1) + rng.standard_normal(rows) > 0).astype(np.int64)


def our_loop(model: ju.Model, optimizer: Any, x: np.ndarray, y: np.ndarray, batch: int) -> Trainer:
    data = ju.Dataset(x, y)
    return Trainer(
        lambda epochs: ju.train(ju.Recipe(lambda key: model, optimizer, epochs=epochs, batch_size=batch), data),
        lambda trained: accuracy(trained, data),
    )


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

    return Trainer(run, lambda params: accuracy(ju.Model.from_nnx(nnx.merge(graph, params)), ju.Dataset(x, y)))


def compare(
    name: str, trainers: dict[str, Any], *, epochs: int, steps: int, repeats: int, must: float, aim: float
) -> dict[str, Any]:
    """Time `epochs` of `steps` each, and set "jaxunlearn" against the quickest of the others."""
    calls = {label: partial(lambda own, _: own.train(epochs), trainer) for label, trainer in trainers.items()}
    timings = measure(calls, repeats=repeats)
    seconds = {label: timing.median / (epochs * steps) for label, timing in timings.items()}
    print(", ".join(f"{label} {value * 1e3:.3g} ms" for label, value in seconds.items()))
    peer = min(value for label, value in seconds.items() if label != "jaxunlearn")
    return {
        **against(name, peer / seconds["jaxunlearn"], must, aim),
        "seconds_per_step": seconds,
        "accuracy": {label: trainers[label].accuracy(timing.value) for label, timing in timings.items()},
        "steps_per_call": epochs * steps,
        "calls": {label: timing.as_json() for label, timing in timings.items()},
    }


def torch_setups(args: argparse.Namespace) -> dict[str, Any]:
    # Imported late, to keep it out of the memory figures.
    from benchmarks.torch_peers import DEVICES, Setup

    device = DEVICES[jax.default_backend()]
    labels = {"eager": "torch", "compiled": "torch_compiled"}
    return {labels[mode]: Setup(device, args.dtype, mode == "compiled") for mode in args.modes}


def resnet_speed(args: argparse.Namespace) -> dict[str, Any]:
    from benchmarks.torch_peers import resnet_steps

    rows, model = images(args.image_steps * 128), nets.resnet18(10, key=jax.random.key(0), dtype=args.dtype)
    trainers: dict[str, Any] = {"jaxunlearn": our_loop(model, SGD, *rows, 128)}
    for label, setup in torch_setups(args).items():
        trainers[label] = resnet_steps(*rows, 128, setup, channels_last=False)
        trainers[f"{label}_channels_last"] = resnet_steps(*rows, 128, setup, channels_last=True)
    return compare("ResNet-18", trainers, epochs=1, steps=args.image_steps, repeats=args.repeats, must=1.3, aim=2)


def mlp_speed(args: argparse.Namespace) -> dict[str, Any]:
    from benchmarks.torch_peers import mlp_steps

    rows, model = table(args.table_steps * 64), nets.mlp(MLP, key=jax.random.key(0), dtype=args.dtype)
    trainers: dict[str, Any] = {"jaxunlearn": our_loop(model, ADAM, *rows, 64)}
    for label, setup in torch_setups(args).items():
        trainers[label] = mlp_steps(MLP, *rows, 64, setup, fused=False)
        trainers[f"{label}_fused_adam"] = mlp_steps(MLP, *rows, 64, setup, fused=True)
    return compare("MLP", trainers, epochs=4, steps=args.table_steps, repeats=args.repeats, must=4, aim=8)


def own_speed(args: argparse.Namespace) -> dict[str, Any]:
    rows, module = images(args.image_steps * 128), OwnNetwork(nnx.Rngs(0))
    trainers = {
        "jaxunlearn": our_loop(ju.Model.from_nnx(module), SGD, *rows, 128),
        "plain_jit": plain_loop(module, *rows, 128),
    }
    name = "A user's own nnx.Conv network"
    return compare(name, trainers, epochs=1, steps=args.image_steps, repeats=args.repeats, must=1, aim=1)


NETWORKS = {"resnet": resnet_speed, "mlp": mlp_speed, "own": own_speed}


def memory(name: str) -> dict[str, Any]:
    """Peak memory of this process after a short run, and after one ten times as long."""
    key = jax.random.key(0)
    if name == "mlp":
        trainer, steps = our_loop(nets.mlp(MLP, key=key), ADAM, *table(4000 * 64), 64), 4000
    else:
        trainer, steps = our_loop(nets.cnn(10, key=key, widths=(8, 16)), SGD, *images(100 * 8), 8), 100
    peaks = {}
    for epochs in (1, 10):
        jax.block_until_ready(trainer.train(epochs))
        peaks[epochs * steps] = peak_bytes()
    print(f"Peak memory, {name}: " + ", ".join(f"{peak / 1e6:.0f} MB at {n:,} steps" for n, peak in peaks.items()))
    return {"name": name, "steps": list(peaks), "peak_bytes": list(peaks.values())}


def main() -> None:
    parser = arguments(__doc__, "training_step", repeats=3)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--modes", nargs="+", choices=("eager", "compiled"), default=["eager"], help="of PyTorch")
    parser.add_argument("--image-steps", type=positive, default=6, help="batches of images in an epoch")
    parser.add_argument("--table-steps", type=positive, default=500, help="batches of the MLP's rows in an epoch")
    parser.add_argument("--no-memory", action="store_true", help="leave out the runs that measure memory")
    args = parser.parse_args()
    if "own" in args.networks and args.dtype != "float32":
        parser.error("The user's own network is float32. Pass --networks resnet mlp.")
    # JAX would otherwise take most of a GPU's memory before PyTorch starts.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if peers := ["torch"] if set(args.networks) - {"own"} else []:
        needs.require(parser, needs.torch_beside_jax)
    peaks = [] if args.no_memory else [alone(memory, name) for name in ("mlp", "cnn")]
    speeds = [NETWORKS[name](args) for name in args.networks]
    record(args.out, {"dtype": args.dtype, "speed": speeds, "memory": peaks}, *peers)


if __name__ == "__main__":
    main()
