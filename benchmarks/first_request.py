"""A small network's first request beside one cold retrain: each in a fresh process, with its compiling.

The model is loaded and the libraries are imported before the clock starts. The retrain is a bare `ju.train`.

Run: python -m benchmarks.first_request
"""

import argparse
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
from benchmarks.record import alone, arguments, record
from jaxunlearn import deep, nets

NETWORKS = {
    "mlp": lambda key: nets.mlp([64, 128, 128, 10], key=key),
    "cnn": lambda key: nets.cnn(10, key=key, channels=1, widths=(16, 32)),
}
EPOCHS, BATCH, CLASS, ROWS = 30, 64, 3, 100
_COMPILATION = "/jax/core/compile/backend_compile_duration"


def digits() -> tuple[ju.Dataset, ...]:
    """Training, validation and holdout rows."""
    x, y = load_digits(return_X_y=True)
    data = ju.Dataset((x / 16).astype(np.float32).reshape(-1, 8, 8, 1), y)
    return tuple(data[part] for part in np.split(np.random.default_rng(0).permutation(len(y)), [1200, 1500]))


def recipe(network: str) -> ju.Recipe:
    return ju.Recipe(NETWORKS[network], optax.adam(3e-3), epochs=EPOCHS, batch_size=BATCH)


def original(network: str) -> bytes:
    return pickle.dumps(ju.train(recipe(network), digits()[0]))


def cold(side: str, network: str, kind: str, pickled: bytes) -> dict[str, Any]:
    """One side's first call, in a process that has compiled nothing."""
    (data, validation, holdout), model = digits(), jax.block_until_ready(jax.device_put(pickle.loads(pickled)))
    request = ju.Request.classes([CLASS]) if kind == "class" else ju.Request.rows(data.ids[:ROWS])
    after, events = request.resolve(data).after, list[str]()
    jax.monitoring.register_event_duration_secs_listener(lambda event, _, **__: events.append(event))
    figures: dict[str, Any] = {}
    start = perf_counter()
    if side == "retrain":
        model = jax.block_until_ready(ju.train(recipe(network), after))
    else:
        result = ju.unlearn(model, data, request, validation=validation, throw=False)
        model, figures = result.model, {"status": result.status, "steps": result.diagnostics["steps"]}
    figures |= {"seconds": perf_counter() - start, "compilations": events.count(_COMPILATION)}
    return figures | {"accuracy": accuracy(model, holdout[np.isin(holdout.y, after.y)])}
