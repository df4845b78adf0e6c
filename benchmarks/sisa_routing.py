"""A recommender with its own training loop: one model, against an ensemble that routes and one that averages.

Each of the three takes the rank and the penalty that are best for it on the validation rows.

Run: python -m benchmarks.sisa_routing --data FOLDER
"""

import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import jaxunlearn as ju
from benchmarks.deep_statuses import ratings
from benchmarks.record import arguments, positive, record
from jaxunlearn.core.data.batches import bucket, pad
from jaxunlearn.core.data.hashing import hash_weights

STEPS = 300
Weights = dict[str, jax.Array]
Split = tuple[ju.Dataset, ju.Dataset, ju.Dataset]


class Setting(NamedTuple):
    rank: int
    penalty: float


SETTINGS = [Setting(rank, penalty) for rank in (4, 8) for penalty in (0.3, 1.0, 3.0, 10.0, 30.0)]


def _rating(weights: Weights, x: jax.Array) -> jax.Array:
    """The last entry of a user's or an item's row is its bias."""
    user, item = weights["users"][x[:, 0]], weights["items"][x[:, 1]]
    return weights["mean"] + user[:, -1] + item[:, -1] + (user[:, :-1] * item[:, :-1]).sum(axis=1)


def _squared(outputs: jax.Array, y: jax.Array) -> jax.Array:
    return (outputs - y) ** 2


@jax.jit
def _descended(start: Weights, x: jax.Array, y: jax.Array, real: jax.Array, penalty: float) -> Weights:
    optimizer = optax.adam(optax.cosine_decay_schedule(0.1, STEPS))

    def loss(weights: Weights) -> jax.Array:
        size = (weights["users"] ** 2).sum() + (weights["items"] ** 2).sum()
        return real @ _squared(_rating(weights, x), y) + penalty * size

    def step(_: jax.Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1])
        return optax.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, STEPS, step, (start, optimizer.init(start)))[0]


def trainer(sizes: np.ndarray, setting: Setting, data: ju.Dataset, seed: int) -> ju.Model:
    rng = np.random.default_rng(seed)
    users, items = (rng.normal(0, 0.1, (size, setting.rank + 1)).astype(np.float32) for size in sizes)
    # Padded, so that shards share a compiled program.
    rows = pad((data.x, data.y, np.ones(len(data), np.float32)), bucket(len(data)))
    weights = _descended({"users": users, "items": items, "mean": data.y.mean()}, *rows, setting.penalty)
    return ju.Model.from_fn(_rating, weights, loss=_squared)


def split(rows: ju.Dataset) -> Split:
    tenth = len(rows) // 10
    return rows[: 8 * tenth], rows[8 * tenth : 9 * tenth], rows[9 * tenth :]


def movielens(path: Path) -> ju.Dataset:
    table = np.random.default_rng(0).permutation(np.loadtxt(path, np.int32))
    return ju.Dataset(table[:, :2] - 1, table[:, 2].astype(np.float32), subjects=table[:, 0])


def error(model: ju.Model, rows: ju.Dataset) -> float:
    return float(np.mean((model.predict(rows) - rows.y) ** 2))


def compared(data: ju.Dataset, validation: ju.Dataset, test: ju.Dataset, shards: int, seeds: int) -> dict[str, Any]:
    sizes = np.concatenate([data.x, validation.x, test.x]).max(axis=0) + 1

    def one(setting: Setting, rows: ju.Dataset, seed: int) -> ju.Model:
        return trainer(sizes, setting, rows, seed)

    def ensemble(setting: Setting, rows: ju.Dataset, seed: int, **options: Any) -> ju.Model:
        return ju.sisa.fit(partial(one, setting), rows, shards=shards, seed=seed, **options)

    ways: dict[str, Callable[..., ju.Model]] = {
        "one model": one,
        "routed": partial(ensemble, route=0),
        "averaged": partial(ensemble, aggregate="mean"),
    }
    figures: dict[str, Any] = {"users": int(sizes[0]), "items": int(sizes[1]), "rows": len(data), "shards": shards}
    figures |= {"error_of_the_mean": float(np.mean((data.y.mean() - test.y) ** 2)), "models": {}}
    for name, way in ways.items():
        best = min(SETTINGS, key=lambda setting: error(way(setting, data, 0), validation))
        models = [way(best, data, seed) for seed in range(seeds)]
        errors = [error(model, test) for model in models]
        own = {**best._asdict(), "errors": errors, "error": statistics.mean(errors)}
        figures["models"][name] = own
        if name == "routed":
            figures["equals_a_fresh_fit"] = _equals_a_fresh_fit(models[0], data, partial(way, best))
        print(name, own, flush=True)
    return figures | {"ratio": figures["models"]["routed"]["error"] / figures["models"]["one model"]["error"]}


def _equals_a_fresh_fit(model: ju.Model, data: ju.Dataset, fit: Callable[[ju.Dataset, int], ju.Model]) -> bool:
    """After some rows, a correction and a person."""
    correction = ju.Request.corrections(data.ids[3:4], y=data.y[3:4] + 1)
    for request in (ju.Request.rows(data.ids[:3]), correction, ju.Request.subjects(data.subjects[4:5])):
        result = ju.unlearn(model, data, request)
        model, data = result.model, result.data
    fresh = ju.Dataset(data.x[::-1], data.y[::-1], ids=data.ids[::-1], subjects=data.subjects[::-1])
    return hash_weights(model) == hash_weights(fit(fresh, 0))


def main() -> None:
    parser = arguments(__doc__, "sisa_routing", data="ml-100k/u.data")
    parser.add_argument("--seeds", type=positive, default=3)
    args = parser.parse_args()
    few, many = (ratings(np.random.default_rng(0), users) for users in (120, 1200))
    cases = [("Generated", few, shards) for shards in (2, 3, 5)]
    cases += [("Generated", many, 5), ("MovieLens 100K", movielens(args.data / "ml-100k" / "u.data"), 5)]
    figures = [{"data": name, **compared(*split(rows), shards, args.seeds)} for name, rows, shards in cases]
    record(args.out, {"seeds": args.seeds, "cases": figures})


if __name__ == "__main__":
    main()
