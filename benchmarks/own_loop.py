"""One call of `ju.benchmark` on a user's own Flax model and loop, and the same times taken again by hand.

Run: python -m benchmarks.own_loop
"""

import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import jax
import numpy as np
import optax
from flax import linen as nn

import jaxunlearn as ju
from benchmarks import generated
from benchmarks.record import arguments, positive, record

FEATURES, WIDTH, BATCH = 16, 64, 256
NETWORK = nn.Sequential([nn.Dense(WIDTH), nn.relu, nn.Dense(generated.CLASSES)])
ADAM = optax.adam(3e-3)


def loss(variables: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(NETWORK.apply(variables, x), y).mean()


# An epoch is one program. On two virtual cores, a call for each step ran at one of two speeds, 1.6 times apart, for
# many seconds at a time and whoever timed it.
@jax.jit
def epoch(carry: Any, x: jax.Array, y: jax.Array, batches: jax.Array) -> Any:
    def step(carry: Any, rows: jax.Array) -> tuple[Any, None]:
        variables, state = carry
        updates, state = ADAM.update(jax.grad(loss)(variables, x[rows], y[rows]), state)
        return (optax.apply_updates(variables, updates), state), None

    return jax.lax.scan(step, carry, batches)[0]


def loop(x: np.ndarray, y: np.ndarray, seed: int, epochs: int) -> Any:
    """Nothing in here is the library's."""
    variables, rng = NETWORK.init(jax.random.key(seed), x[:1]), np.random.default_rng(seed)
    carry, rows = (variables, ADAM.init(variables)), jax.device_put((x, y))
    for _ in range(epochs):
        carry = epoch(carry, *rows, rng.permutation(len(x))[: len(x) // BATCH * BATCH].reshape(-1, BATCH))
    return carry[0]


def trainer(data: ju.Dataset, seed: int, *, epochs: int) -> ju.Model:
    return ju.Model.from_linen(NETWORK, loop(data.x, data.y, seed, epochs))


def by_hand(x: np.ndarray, y: np.ndarray, validation: ju.Dataset, epochs: int, repeats: int) -> dict[str, list[float]]:
    """With a stopwatch of its own, since the project's is what it checks. The retrain is the bare loop."""
    data, request = ju.Dataset(x, y), ju.Request.classes([0])
    model = trainer(data, 0, epochs=epochs)
    calls: dict[str, Callable[[], Any]] = {
        "unlearn": lambda: ju.unlearn(model, data, request, validation=validation, throw=False).model.params,
        "retrain": lambda: loop(x[y != 0], y[y != 0], 0, epochs),
    }
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(repeats + 1):
        for name, call in calls.items():
            start = perf_counter()
            jax.block_until_ready(call())
            seconds[name].append(perf_counter() - start)
    return {name: own[1:] for name, own in seconds.items()}


def main() -> None:
    parser = arguments(__doc__, "own_loop", repeats=7)
    parser.add_argument("--rows", type=positive, nargs="+", default=[10_000, 30_000, 100_000, 300_000, 1_000_000])
    parser.add_argument("--epochs", type=positive, default=10)
    parser.add_argument("--plot", type=Path, help="a file for the figure")
    args = parser.parse_args()
    data, validation, holdout = generated.clusters(max(args.rows), (FEATURES,))
    counts, checks = sorted(set(args.rows)), list[dict[str, list[float]]]()

    def check(model: ju.Model, retrained: ju.Model) -> dict[str, float]:
        """Straight after each point, since the machine's speed drifts by a tenth within a minute."""
        if model is retrained:
            rows = counts[len(checks)]
            checks.append(by_hand(data.x[:rows], data.y[:rows], validation, args.epochs, args.repeats))
        return {}

    options: dict[str, Any] = {"validation": validation, "holdout": holdout, "repeats": args.repeats, "metrics": check}
    timings = ju.benchmark(partial(trainer, epochs=args.epochs), data, ju.Request.classes([0]), rows=counts, **options)
    print(timings)
    if args.plot:
        timings.plot(args.plot)
    points = []
    for rows, ours, theirs, samples in zip(counts, timings.records[::2], timings.records[1::2], checks, strict=True):
        medians = {name: statistics.median(own) for name, own in samples.items()}
        sides = {"unlearn": ours, "retrain": theirs}
        differences = {name: sides[name]["seconds"] / median - 1 for name, median in medians.items()}
        print(f"{rows:,} rows, against a measurement by hand:", {name: f"{d:+.1%}" for name, d in differences.items()})
        points.append({**sides, "by_hand": medians, "samples_by_hand": samples, "differences": differences})
    setting = (
        f"A Flax MLP {FEATURES}-{WIDTH}-{generated.CLASSES} in its own loop of {args.epochs} epochs; the "
        "default method forgets a class"
    )
    record(args.out, {"setting": setting, "points": points})


if __name__ == "__main__":
    main()
