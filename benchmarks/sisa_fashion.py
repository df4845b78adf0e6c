"""SISA with 20 shards and 5 slices against retraining one model, on Fashion-MNIST.

Run: python -m benchmarks.sisa_fashion --data FOLDER_OF_FASHION_MNIST
"""

import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import optax

import jaxunlearn as ju
from benchmarks.record import against, arguments, record
from jaxunlearn.experiment.timing import timed

SHARDS, SLICES, SIZES = 20, 5, (5, 20, 50, 150)
# So that a request and its commit are timed apart.
TRIAL = ju.sisa.Replay(commit=False)
RECIPE = ju.Recipe(
    lambda key: ju.nets.mlp([784, 256, 10], key=key),
    lambda steps: optax.adam(optax.cosine_decay_schedule(3e-3, steps)),
    epochs=12,
    batch_size=128,
)


def request_seconds(ensemble: ju.sisa.Ensemble, data: ju.Dataset, ids: Any) -> float:
    return timed(lambda: ju.unlearn(ensemble, data, ju.Request.rows(ids)))[0]


def one_of_each_slice(ensemble: ju.sisa.Ensemble, data: ju.Dataset, rng: np.random.Generator) -> list[int]:
    """A random row is in each slice equally often, so these give the mean without the luck of the draw."""
    slices = ensemble.placement(data)[1]
    return [rng.choice(data.ids[slices == number]) for number in range(SLICES)]


def on_disk(data: ju.Dataset, rng: np.random.Generator) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        fit, ensemble = timed(partial(ju.sisa.fit, RECIPE, data, shards=SHARDS, slices=SLICES, checkpoints=folder))
        requests, commits = [], []
        for _ in range(2):
            for row in one_of_each_slice(ensemble, data, rng):
                seconds, result = timed(partial(ju.unlearn, ensemble, data, ju.Request.rows([row]), TRIAL))
                ensemble, data = result.model, result.data
                requests.append(seconds)
                commits.append(timed(partial(ju.sisa.commit, ensemble))[0])
        size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    return {"fit": fit, "request": statistics.mean(requests), "commit": statistics.mean(commits), "bytes": size}


def main() -> None:
    parser = arguments(__doc__, "sisa_fashion", data="the IDX files of Fashion-MNIST")
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()
    data, test = (
        ju.datasets.read_idx(args.data / f"{name}-images-idx3-ubyte.gz", args.data / f"{name}-labels-idx1-ubyte.gz")
        for name in ("train", "t10k")
    )
    rng = np.random.default_rng(0)
    single = ju.train(RECIPE, data)
    fit, ensemble = timed(partial(ju.sisa.fit, RECIPE, data, shards=SHARDS, slices=SLICES))
    models = {"one model": single, "ensemble": ensemble, "one shard": ensemble.member(0)}
    accuracy = {name: float(np.mean(model.predict(test) == test.y)) for name, model in models.items()}

    # The retrain is on the same rows each time, so that it compiles nothing. The two sides take turns.
    retrains, requests = [], []
    for _ in range(args.rounds):
        retrains.append(timed(partial(ju.train, RECIPE, data))[0])
        requests += [request_seconds(ensemble, data, [row]) for row in one_of_each_slice(ensemble, data, rng)]
    retrain, seconds = statistics.mean(retrains), {1: statistics.mean(requests)}
    for size in SIZES:
        draws = [rng.choice(data.ids, size, replace=False) for _ in range(3)]
        seconds[size] = statistics.mean(request_seconds(ensemble, data, ids) for ids in draws)
    ideal = {size: ju.sisa.plan(SHARDS, SLICES, size, epochs=RECIPE.epochs).speedup for size in seconds}
    disk = on_disk(data, rng)

    print(f"Accuracy {accuracy}; retrain {retrain:.2f} s; first fit {fit:.1f} s; on disk {disk}")
    print("| Rows | Seconds | Speed-up | Planned |\n| --- | --- | --- | --- |")
    for size, taken in seconds.items():
        print(f"| {size} | {taken:.2f} | {retrain / taken:.1f}× | {ideal[size]:.1f}× |")
    target = against("one row", retrain / seconds[1], 15, 0.9 * ideal[1])
    figures = {"accuracy": accuracy, "retrains": retrains, "first_fit": fit, "one_row_requests": requests}
    record(args.out, figures | {"seconds": seconds, "planned": ideal, "on_disk": disk, "targets": [target]})


if __name__ == "__main__":
    main()
