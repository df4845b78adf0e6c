"""Default class removals in small simulated federations, each audited beside federated retrains.

Run: python -m benchmarks.federated_statuses
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import jaxunlearn as ju
from benchmarks.duel import accuracy
from benchmarks.record import arguments, positive, record
from jaxunlearn.cli.cache import use_compilation_cache

_ADAM, _SGD = optax.adam(1e-2), optax.sgd(0.05, momentum=0.9)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    recipe: ju.Recipe
    data: ju.Dataset
    holdout: ju.Dataset
    classes: list[int]
    federation: dict[str, Any]
    validation: ju.Dataset | None = None

    def trained(self, data: ju.Dataset, seed: int) -> ju.Model:
        return ju.federated.train(self.recipe, data, **self.federation, seed=seed)


class Small(nnx.Module):
    """For 8 × 8 images. An audit's relearning takes thousands of steps, which this keeps cheap."""

    def __init__(self, classes: int, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(1, 12, (4, 4), strides=2, padding="VALID", rngs=rngs)
        self.hidden, self.head = nnx.Linear(108, 32, rngs=rngs), nnx.Linear(32, classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(nnx.relu(self.hidden(nnx.relu(self.conv(x)).reshape(len(x), -1))))


def small(classes: int, optimizer: Any) -> ju.Recipe:
    return ju.Recipe(lambda key: ju.Model.from_nnx(Small(classes, nnx.Rngs(key))), optimizer, epochs=1, batch_size=32)


def patterns(counts: list[int], seed: int) -> ju.Dataset:
    """So many images of each class, which is a pattern of its own under noise."""
    y = np.repeat(np.arange(len(counts)), counts)
    own = np.random.default_rng(0).normal(size=(len(counts), 8, 8, 1))
    return ju.Dataset((own[y] + np.random.default_rng(seed).normal(size=(len(y), 8, 8, 1))).astype(np.float32), y)


def cases() -> Iterator[Case]:
    deal, digits = ju.federated.partition, load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    rows = ju.Dataset((digits.images[order, ..., None] / 16).astype(np.float32), digits.target[order])
    data, holdout, adam, sgd = rows[:1200], rows[1200:], small(10, _ADAM), small(10, _SGD)
    half, skewed = {"rounds": 24, "clients_per_round": 3}, deal(data, clients=6, dirichlet=0.5)
    yield Case("Digits, two classes", adam, deal(data, clients=6), holdout, [1, 8], half)
    yield Case("Digits, skewed clients that drop out", adam, skewed, holdout, [5], {"rounds": 24, "dropout": 0.3})
    few = deal(data[(data.y != 0) | (np.cumsum(data.y == 0) <= 30)], clients=6)
    yield Case("Digits, a class of 30 rows", adam, few, holdout, [0], half)
    fewer = deal(data[:900], clients=4, bias=0.5)
    yield Case("Digits, SGD, with validation rows", sgd, fewer, holdout, [7], {"rounds": 32}, data[900:])

    unseen, five = patterns([100] * 5, 2), small(5, _ADAM)
    uneven, even = deal(patterns([200, 200, 200, 3000, 6], 1), clients=3), deal(patterns([200] * 5, 1), clients=5)
    yield Case("Patterns, classes of 3,000 and 6 rows", five, uneven, unseen, [3, 4], {"rounds": 8})
    yield Case("Patterns, a class of 200 rows beside those", five, uneven, unseen, [0], {"rounds": 8})
    yield Case("Patterns, three classes of five", five, even, unseen, [0, 2, 4], {"rounds": 8})

    cnn = ju.Recipe(lambda key: ju.nets.cnn(10, key=key, channels=1, widths=(16, 32)), _ADAM, epochs=1, batch_size=32)
    biased = deal(data, clients=6, bias=0.3)
    yield Case("Digits, BatchNorm, biased clients", cnn, biased, holdout, [3], {"rounds": 12, "clients_per_round": 3})


def judged(case: Case, references: int, seed: int) -> dict[str, Any]:
    request, model = ju.Request.classes(case.classes), case.trained(case.data, seed)
    retrain, *others = ju.audit.references(case.trained, case.data, request, count=references + 1, seed=seed)
    gone, kept = (case.holdout[np.isin(case.holdout.y, case.classes) == side] for side in (True, False))

    def audited(candidate: ju.Model) -> dict[str, Any]:
        report = ju.audit.evaluate(model, candidate, case.data, request, holdout=case.holdout, references=others)
        return {
            "leak": report.verdict == "leak",
            "verdict": report.verdict,
            "failed_checks": [check.name for check in report.checks if check.failure],
            "accuracy": accuracy(candidate, kept),
        }

    result = ju.unlearn(model, case.data, request, seed=seed, validation=case.validation, throw=False)
    return {
        "kind": "federated classes",
        "name": case.name,
        "status": result.status,
        **audited(result.model),
        **{name: result.diagnostics.get(name) for name in ("rounds", "shrinks", "class_accuracy", "recovered")},
        **{f"retrain_{name}": value for name, value in audited(retrain).items()},
        "retrain_rounds": case.federation["rounds"],
        "class_rows": [int(np.sum(case.data.y == label)) for label in case.classes],
        "original_class_accuracy": [accuracy(model, gone[gone.y == label]) for label in case.classes],
    }


def main() -> None:
    parser = arguments(__doc__, "federated_statuses")
    parser.add_argument("--references", type=positive, default=4)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    use_compilation_cache()
    requests = []
    for case in cases():
        requests.append(judged(case, args.references, args.seed))
        print(requests[-1], flush=True)
    record(args.out, {"references": args.references, "requests": requests})


if __name__ == "__main__":
    main()
