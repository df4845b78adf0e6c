"""Fit a SISA ensemble on several hosts, and forget a row. Start it once on each, with its own --process:

    python examples/sisa_hosts.py --coordinator 127.0.0.1:7788 --processes 2 --process 0 --checkpoints DIR &
    python examples/sisa_hosts.py --coordinator 127.0.0.1:7788 --processes 2 --process 1 --checkpoints DIR

On real hosts the coordinator is an address of the first, and DIR is on a file system that they share.
"""

import argparse

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxunlearn as ju

RECIPE = ju.Recipe(
    lambda key: ju.nets.mlp([64, 32, 10], dropout=0.1, key=key),
    lambda steps: optax.adam(optax.cosine_decay_schedule(0.02, steps)),
    epochs=6,
    batch_size=32,
)


def forget_some_digits(mesh: jax.sharding.Mesh | None, checkpoints: str | None) -> ju.Result:
    # Every process makes the same calls, with the same data.
    x, y = load_digits(return_X_y=True)
    data = ju.Dataset(x.astype(np.float32) / 16, y)
    ensemble = ju.sisa.fit(RECIPE, data, shards=5, slices=2, mesh=mesh, checkpoints=checkpoints)
    return ju.unlearn(ensemble, data, ju.Request.rows([3, 14, 15]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--coordinator", required=True, metavar="ADDRESS:PORT")
    parser.add_argument("--processes", type=int, required=True)
    parser.add_argument("--process", type=int, required=True)
    parser.add_argument("--checkpoints", metavar="DIR")
    args = parser.parse_args()
    jax.distributed.initialize(
        args.coordinator,
        args.processes,
        args.process,
        cluster_detection_method="deactivate",
        coordinator_bind_address=args.coordinator,  # by default it listens on every interface
    )
    print(forget_some_digits(jax.make_mesh((jax.device_count(),), ("shards",)), args.checkpoints))


if __name__ == "__main__":
    main()
