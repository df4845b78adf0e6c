"""Is "ok" true? Varied requests on small networks with the defaults, each audited against real retrains.

Run: python -m benchmarks.deep_statuses
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxunlearn as ju
from benchmarks.record import arguments, positive, record

REFERENCES = 8
USERS, ITEMS, RATINGS, FACTORS = 120, 80, 50, 4


class Case(NamedTuple):
    kind: str
    name: str
    recipe: ju.Recipe
    data: ju.Dataset
    request: ju.Request
    validation: ju.Dataset
    holdout: ju.Dataset


def _perceptron(*sizes: int) -> Callable[[jax.Array], ju.Model]:
    return lambda key: ju.nets.mlp(sizes, key=key)


def _factors(key: jax.Array) -> ju.Model:
    users, items = jax.random.split(key)
    params = {
        "users": 0.1 * jax.random.normal(users, (USERS, 2 * FACTORS)),
        "items": 0.1 * jax.random.normal(items, (ITEMS, 2 * FACTORS)),
    }
    return ju.Model.from_fn(_rating, params, loss=_squared)


def _rating(params: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    return (params["users"][x[:, 0]] * params["items"][x[:, 1]]).sum(axis=1)


def _squared(outputs: jax.Array, y: jax.Array) -> jax.Array:
    return (outputs - y) ** 2


DIGITS = ju.Recipe(_perceptron(64, 32, 10), optax.adam(1e-2), epochs=20, batch_size=64)
BLOBS = ju.Recipe(_perceptron(20, 64, 64, 6), optax.adam(3e-3), epochs=30, batch_size=64)
IMAGES = ju.Recipe(
    lambda key: ju.nets.cnn(10, key=key, channels=1, widths=(8, 32)), optax.sgd(0.1, 0.9), epochs=12, batch_size=64
)
RECOMMENDER = ju.Recipe(_factors, optax.adam(2e-2), epochs=30, batch_size=128)


def digit_cases(rng: np.random.Generator) -> Iterator[Case]:
    x, y = load_digits(return_X_y=True)
    order = rng.permutation(len(y))
    digits = ju.Dataset(x[order].astype(np.float32) / 16, y[order])
    data, unseen = digits[:900], (digits[900:1300], digits[1300:])
    one, *two = rng.choice(10, 3, replace=False)
    yield Case("classes", "digits, one", DIGITS, data, ju.Request.classes([one]), *unseen)
    yield Case("classes", "digits, two", DIGITS, data, ju.Request.classes(two), *unseen)
    images = ju.Dataset(digits.x.reshape(-1, 8, 8, 1), digits.y)
    request = ju.Request.classes([one])
    yield Case("classes", "digits, one, from a CNN", IMAGES, images[:900], request, images[900:1300], images[1300:])
    yield Case("rows", "digits, 100", DIGITS, data, ju.Request.rows(range(100)), *unseen)
    wrong = ju.Dataset(data.x, np.where(np.arange(900) < 150, (data.y + 1) % 10, data.y))
    yield Case("mislabelled rows", "digits, deleted", DIGITS, wrong, ju.Request.rows(range(150)), *unseen)
    corrections = ju.Request.corrections(range(150), y=data.y[:150])
    yield Case("mislabelled rows", "digits, corrected", DIGITS, wrong, corrections, *unseen)


def blob_cases(rng: np.random.Generator) -> Iterator[Case]:
    """Six overlapping classes, which the network partly memorises, from people who each have a shift of their own."""
    centres = rng.normal(size=(6, 20))

    def draw(counts: list[int], *, noise: float, shift: float = 0.0) -> ju.Dataset:
        y = rng.permutation(np.repeat(range(6), counts))
        people = np.arange(len(y)) // 40
        x = centres[y] + shift * rng.normal(size=(people[-1] + 1, 20))[people] + noise * rng.normal(size=(len(y), 20))
        return ju.Dataset(x.astype(np.float32), y, subjects=people)

    data, *unseen = (draw([count] * 6, noise=1.5, shift=0.7) for count in (300, 300, 400))
    yield Case("classes", "overlapping, one", BLOBS, data, ju.Request.classes([0]), *unseen)
    yield Case("rows", "memorised, 200", BLOBS, data, ju.Request.rows(rng.choice(1800, 200, replace=False)), *unseen)
    yield Case("one person", "memorised, 40 rows", BLOBS, data, ju.Request.subjects([7]), *unseen)
    data, *unseen = (draw([200, 200, 200, 1000, few, 200], noise=0.7) for few in (6, 6, 24))
    yield Case("classes of very different sizes", "1,000 and 6", BLOBS, data, ju.Request.classes([3, 4]), *unseen)


def ratings(rng: np.random.Generator, users: int) -> ju.Dataset:
    tastes, traits = rng.normal(size=(users, FACTORS)), rng.normal(size=(ITEMS, FACTORS))
    pairs = np.array([(user, item) for user in range(users) for item in rng.choice(ITEMS, RATINGS, replace=False)])
    pairs = rng.permutation(pairs)
    y = (tastes[pairs[:, 0]] * traits[pairs[:, 1]]).sum(axis=1) / 2 + 0.3 * rng.normal(size=len(pairs))
    return ju.Dataset(pairs.astype(np.int32), y.astype(np.float32), subjects=pairs[:, 0])


def recommender_cases(rng: np.random.Generator) -> Iterator[Case]:
    rows = ratings(rng, USERS)
    data, validation, holdout = rows[:4400], rows[4400:5200], rows[5200:]
    request = ju.Request.subjects([user := rng.integers(USERS)])
    yield Case(
        "a recommender's user", "ratings", RECOMMENDER, data, request, validation, holdout[holdout.subjects != user]
    )


def outcome(case: Case, seed: int) -> dict[str, Any]:
    model = ju.train(case.recipe, case.data, seed=seed)
    result = ju.unlearn(model, case.data, case.request, validation=case.validation, seed=seed, throw=False)
    honest, *references = ju.audit.references(case.recipe, case.data, case.request, count=REFERENCES + 1, seed=seed + 1)
    audit = partial(
        ju.audit.evaluate, data=case.data, request=case.request, holdout=case.holdout, references=references
    )
    ours, theirs = (audit(model, each) for each in (result, honest))
    row: dict[str, Any] = {"kind": case.kind, "name": case.name, "status": result.status, "verdict": ours.verdict}
    row |= {"leak": ours.verdict == "leak", "retrain_leak": theirs.verdict == "leak"}
    row |= {"failed": [check.name for check in ours.checks if check.failure]}
    print(*row.values(), sep=" | ", flush=True)
    return row


def cases(seed: int) -> Iterator[Case]:
    for number, family in enumerate((digit_cases, blob_cases, recommender_cases)):
        yield from family(np.random.default_rng([seed, number]))


def main() -> None:
    parser = arguments(__doc__, "deep_statuses")
    parser.add_argument("--seeds", type=positive, default=6)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    record(args.out, {"requests": [outcome(case, seed) for seed in seeds for case in cases(seed)]})


if __name__ == "__main__":
    main()
