"""A client with memorised rows leaves: the default beside whole federated retrains, and plain ones of as few rounds.

Run: python -m benchmarks.federated_leaving --data FOLDER. Without --data, only the cases on digits run.
"""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxunlearn as ju
from benchmarks.duel import accuracy
from benchmarks.record import arguments, positive, record
from jaxunlearn.cli.cache import use_compilation_cache
from jaxunlearn.federated.model import Federation
from jaxunlearn.federated.simulation import Simulation

CLIENTS, PER_ROUND = 10, 5
# Added to the original's seed for a request, and for a reference. Either would otherwise start as the original did.
_LATER, _REFERENCE = 1000, 2000
_COSTS = ("rounds", "local_steps", "bytes")
MLP = ju.Recipe(lambda key: ju.nets.mlp((196, 128, 10), key=key), optax.sgd(0.05, 0.9), epochs=2, batch_size=32)
CNN = ju.Recipe(
    lambda key: ju.nets.cnn(10, key=key, channels=1, widths=(8, 16)), optax.sgd(0.05, 0.9), epochs=1, batch_size=16
)
# The recipe, the rounds, and the concentration of each class's shares among the clients.
CASES = {
    "fashion_iid": (MLP, 100, None),
    "fashion_skewed": (MLP, 100, 0.3),
    "digits_iid": (CNN, 60, None),
    "digits_skewed": (CNN, 60, 0.3),
}


def fashion(folder: Path) -> list[ju.Dataset]:
    """Training, validation and holdout rows, at half the resolution."""
    rows = ju.datasets.read_idx(*(folder / f"train-{kind}-ubyte.gz" for kind in ("images-idx3", "labels-idx1")))[:9000]
    rows = ju.Dataset((rows.x.reshape(-1, 14, 2, 14, 2).mean((2, 4)) / 255).reshape(-1, 196).astype("f"), rows.y)
    return [rows[:3000], rows[3000:6000], rows[6000:]]


def digits() -> list[ju.Dataset]:
    known = load_digits()
    order = np.random.default_rng(0).permutation(len(known.target))
    rows = ju.Dataset((known.images[order, ..., None] / 16).astype("f"), known.target[order])
    return [rows[:900], rows[900:1350], rows[1350:]]


@dataclasses.dataclass
class Case:
    """The client that leaves is the one whose size is nearest to the mean."""

    recipe: ju.Recipe
    rounds: int
    data: ju.Dataset
    validation: ju.Dataset
    holdout: ju.Dataset

    def __post_init__(self) -> None:
        sizes = np.bincount(self.data.clients)
        self.request = ju.Request.clients([np.abs(sizes - sizes.mean()).argmin()])
        self.change = self.request.resolve(self.data)

    def scores(self, model: ju.Model) -> dict[str, float]:
        return {"accuracy": accuracy(model, self.holdout), "forget_accuracy": accuracy(model, self.change.forget)}

    def retrained(
        self, federation: Federation, seed: int, on_round: Callable[[int, Any], Any] | None = None
    ) -> tuple[ju.Model, dict[str, Any]]:
        simulation = Simulation(self.recipe, self.change.after, federation, seed, None)
        model = simulation.trained(on_round, progress=False)
        return model, self.scores(model) | {name: simulation.costs[name] for name in _COSTS}

    def reference(self, seed: int) -> tuple[ju.Model, dict[str, Any]]:
        curve: list[float] = []
        model, found = self.retrained(
            Federation(self.rounds, PER_ROUND), seed, lambda _, each: curve.append(accuracy(each, self.validation))
        )
        return model, found | {"rounds_to_within_2": 1 + int(np.argmax(np.array(curve) >= curve[-1] - 0.02))}

    def request_of(self, seed: int, references: list[ju.Model]) -> dict[str, Any]:
        original = ju.federated.train(
            self.recipe, self.data, rounds=self.rounds, clients_per_round=PER_ROUND, seed=seed
        )
        result = ju.unlearn(original, self.data, self.request, validation=self.validation, seed=_LATER + seed)
        given = original, result, self.data, self.request
        # A direct check would overrule the attacks, so each runs alone.
        report = ju.audit.evaluate(*given, holdout=self.holdout, references=references, verify=False)
        own = {name: result.diagnostics[name] for name in (*_COSTS, "runs")} | self.scores(result.model)
        own |= {"status": result.status, "guarantee": result.guarantee.kind, "verdict": report.verdict}
        own["failed"] = [check.name for check in report.checks if check.failure]
        own["verified"] = ju.audit.evaluate(*given, holdout=self.holdout, internals=False).verified
        own["auc"] = {name: each.unlearned.auc.value for name, each in report.attacks.items()}
        control = ju.audit.evaluate(
            original, original, *given[2:], holdout=self.holdout, references=references, internals=False
        )
        before = {
            "verdict": control.verdict,
            "auc": {name: each.original.auc.value for name, each in report.attacks.items()},
        }
        few = result.diagnostics["rounds"]
        return {
            "original": self.scores(original) | before,
            "default": own,
            "plain": self.retrained(Federation(few, PER_ROUND), _LATER + seed)[1],
            "plain, all clients": self.retrained(Federation(few), _LATER + seed)[1],
        }

    def measured(self, seeds: int, references: int) -> dict[str, Any]:
        models, retrains = zip(*(self.reference(_REFERENCE + at) for at in range(references)), strict=True)
        requests = [self.request_of(seed, list(models)) for seed in range(seeds)]
        return {
            "rows": len(self.data),
            "forget_rows": len(self.change.forget),
            "retrains": retrains,
            "requests": requests,
        }


def main() -> None:
    parser = arguments(__doc__, "federated_leaving")
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="the folder that holds Fashion-MNIST's IDX files")
    parser.add_argument("--cases", nargs="+", choices=CASES, help="those already in the result file stay")
    parser.add_argument("--seeds", type=positive, default=3)
    parser.add_argument("--references", type=positive, default=8)
    parser.add_argument("--rounds", type=positive, help="of training, in place of each case's own")
    args = parser.parse_args()
    names = args.cases or [name for name in CASES if args.data or name.startswith("digits")]
    if not args.data and any(name.startswith("fashion") for name in names):
        parser.error("The cases on Fashion-MNIST need --data.")
    use_compilation_cache()
    cases = json.loads(args.out.read_text())["cases"] if args.out.exists() else {}
    for name in names:
        recipe, rounds, dirichlet = CASES[name]
        rows, *unseen = digits() if name.startswith("digits") else fashion(args.data)
        data = ju.federated.partition(rows, clients=CLIENTS, dirichlet=dirichlet)
        cases[name] = Case(recipe, args.rounds or rounds, data, *unseen).measured(args.seeds, args.references)
        print(name, cases[name], flush=True)
        record(args.out, {"cases": cases})


if __name__ == "__main__":
    main()
