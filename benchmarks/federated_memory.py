"""Peak memory of simulated rounds, as the clients grow in total and in a round. Each runs in a process of its own.

Run: python -m benchmarks.federated_memory
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import jaxunlearn as ju
from benchmarks.record import RESULTS, alone, peak_bytes, record
from jaxunlearn.experiment.timing import timed


def run(clients: int, per_round: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    data = ju.Dataset(rng.standard_normal((20_000, 256), np.float32), rng.integers(0, 10, 20_000))
    # Large enough that a copy for each client would show.
    recipe = ju.Recipe(lambda key: ju.nets.mlp([256, 4096, 10], key=key), optax.sgd(0.01, 0.9), epochs=1, batch_size=50)
    data = ju.federated.partition(data, clients=clients)
    seconds, model = timed(partial(ju.federated.train, recipe, data, rounds=3, clients_per_round=per_round))
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(model))
    return {"clients": clients, "per_round": per_round, "seconds": seconds, "model": size, "peak": peak_bytes()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "federated_memory.json")
    out = parser.parse_args().out
    runs = [alone(run, *counts) for counts in ((100, 10), (1000, 10), (100, 100), (1000, 100))]
    print(*runs, sep="\n")
    record(out, {"runs": runs})


if __name__ == "__main__":
    main()
