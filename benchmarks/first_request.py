"""A small network's first request beside one cold retrain: each in a fresh process, with its compiling.

The model is loaded and the libraries are imported before the clock starts. The retrain is a bare `ju.train`.

Run: python -m benchmarks.first_request
"""

import os
import pickle
import statistics
from time import perf_counter
from typing import Any

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxunlearn as ju
from benchmarks.duel import accuracy
from benchmarks.record import alone, arguments, positive, record
from jaxunlearn import deep, nets  # noqa: F401  (they load on first use, which would be on the clock)

BATCH, CLASS, ROWS = 64, 3, 100
_COMPILATION = "/jax/core/compile/backend_compile_duration"


def _plain(key: jax.Array) -> ju.Model:
    """NumPy draws its weights, so that a retrain has as little as possible to compile."""
    rng = np.random.default_rng(jax.random.key_data(key).tolist())
    weights = [rng.standard_normal(shape, np.float32) / 8 for shape in ((64, 64), (64, 10))]
    return ju.Model.from_fn(_two_layers, weights)


def _two_layers(weights: list[jax.Array], x: jax.Array) -> jax.Array:
    return jax.nn.relu(x.reshape(len(x), -1) @ weights[0]) @ weights[1]


ADAM = optax.adam(3e-3)
RECIPES = {
    "mlp": ju.Recipe(lambda key: nets.mlp([64, 128, 128, 10], key=key), ADAM, epochs=30, batch_size=BATCH),
    "cnn": ju.Recipe(lambda key: nets.cnn(10, key=key, channels=1, widths=(16, 32)), ADAM, epochs=30, batch_size=BATCH),
    "plain": ju.Recipe(_plain, ADAM, epochs=10, batch_size=BATCH),
}


def digits() -> tuple[ju.Dataset, ...]:
    """Training, validation and holdout rows."""
    x, y = load_digits(return_X_y=True)
    data = ju.Dataset((x / 16).astype(np.float32).reshape(-1, 8, 8, 1), y)
    return tuple(data[part] for part in np.split(np.random.default_rng(0).permutation(len(y)), [1200, 1500]))


def original(network: str) -> bytes:
    return pickle.dumps(ju.train(RECIPES[network], digits()[0]))


def cold(side: str, network: str, kind: str, pickled: bytes) -> dict[str, Any]:
    """One side's first call, in a process that has compiled nothing."""
    (data, validation, holdout), model = digits(), jax.block_until_ready(jax.device_put(pickle.loads(pickled)))
    request = ju.Request.classes([CLASS]) if kind == "class" else ju.Request.rows(data.ids[:ROWS])
    after, events = request.resolve(data).after, list[str]()
    jax.monitoring.register_event_duration_secs_listener(lambda event, duration_secs, **_: events.append(event))
    figures: dict[str, Any] = {}
    start = perf_counter()
    if side == "retrain":
        model = jax.block_until_ready(ju.train(RECIPES[network], after))
    else:
        result = ju.unlearn(model, data, request, ju.deep.NegGradPlus(), validation=validation, throw=False)
        model, figures = result.model, {"status": result.status, "steps": result.diagnostics["steps"]}
    figures |= {"seconds": perf_counter() - start, "compilations": events.count(_COMPILATION)}
    return figures | {"accuracy": accuracy(model, holdout[np.isin(holdout.y, after.y)])}


def compared(network: str, kind: str, pickled: bytes, repeats: int) -> dict[str, Any]:
    runs: dict[str, list[dict[str, Any]]] = {"unlearn": [], "retrain": []}
    for _ in range(repeats):
        for side, own in runs.items():
            own.append(alone(cold, side, network, kind, pickled))
    sides: dict[str, dict[str, Any]] = {}
    for side, own in runs.items():
        samples = [run.pop("seconds") for run in own]
        sides[side] = own[0] | {"median": statistics.median(samples), "spread": [min(samples), max(samples)]}
        sides[side]["samples"] = samples
    ours, theirs = (each["median"] for each in sides.values())
    print(f"{network}, {kind}: {ours:.2f} s, {ours / theirs:.2f} of a retrain's {theirs:.2f} s", flush=True)
    return {"network": network, "request": kind, **sides, "ratio": ours / theirs}


def main() -> None:
    parser = arguments(__doc__, "first_request")
    parser.add_argument("--networks", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--requests", nargs="+", choices=("rows", "class"), default=["rows", "class"])
    parser.add_argument("--repeats", type=positive, default=3, help="processes for each side")
    args = parser.parse_args()
    # For the processes that follow, whatever cache the user has set up.
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    models = {network: alone(original, network) for network in args.networks}
    cases = [compared(network, kind, models[network], args.repeats) for network in models for kind in args.requests]
    record(args.out, {"cases": cases})


if __name__ == "__main__":
    main()
