"""A client with memorised rows leaves: the default beside whole federated retrains, and plain ones of as few rounds.

Run: python -m benchmarks.federated_leaving --data FOLDER. Without --data, only the case on digits runs.
"""

import dataclasses
import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxunlearn as ju
from benchmarks.duel import accuracy
from benchmarks.record import arguments, positive, record, write
from jaxunlearn.cli.cache import use_compilation_cache
from jaxunlearn.federated.model import Federation
from jaxunlearn.federated.simulation import Simulation

CLIENTS, PER_ROUND = 8, 4
# Added to the original's seed for a request, and for a reference. Either would otherwise start as the original did.
_LATER, _REFERENCE = 1000, 2000
_COSTS = ("rounds", "local_steps", "bytes")
_Run = tuple[ju.Model, dict[str, Any]]
MLP = ju.Recipe(lambda key: ju.nets.mlp((784, 64, 10), key=key), optax.sgd(0.04, 0.9), epochs=5, batch_size=32)
CNN = ju.Recipe(
    lambda key: ju.nets.cnn(10, key=key, channels=1, widths=(8, 16)), optax.sgd(0.05, 0.9), epochs=1, batch_size=16
)


def _cosine(steps: int) -> optax.GradientTransformation:
    return optax.sgd(optax.cosine_decay_schedule(0.04, steps), 0.9)


# The recipe, the rounds, and the concentration of each class's shares among the clients.
CASES = {
    "fashion_iid": (MLP, 50, None),
    "fashion_skewed": (MLP, 50, 0.5),
    "fashion_skewed_cosine": (dataclasses.replace(MLP, optimizer=_cosine), 50, 0.5),
    "digits_skewed": (CNN, 50, 0.5),
}


def fashion(folder: Path) -> list[ju.Dataset]:
    """Training, validation and holdout rows."""
    rows = ju.datasets.read_idx(*(folder / f"train-{kind}-ubyte.gz" for kind in ("images-idx3", "labels-idx1")))[:9000]
    rows = ju.Dataset((rows.x.reshape(-1, 784) / 255).astype("f"), rows.y)
    return [rows[:1600], rows[3000:6000], rows[6000:]]


def digits() -> list[ju.Dataset]:
    known = load_digits()
    order = np.random.default_rng(0).permutation(len(known.target))
    rows = ju.Dataset((known.images[order, ..., None] / 16).astype("f"), known.target[order])
    return [rows[:900], rows[900:1350], rows[1350:]]


@dataclasses.dataclass
class Case:
    """The client that leaves is the one whose size is nearest to the mean. Finished work is kept in `folder`."""

    recipe: ju.Recipe
    rounds: int
    data: ju.Dataset
    validation: ju.Dataset
    holdout: ju.Dataset
    folder: Path

    def __post_init__(self) -> None:
        sizes = np.bincount(self.data.clients)
        self.request = ju.Request.clients([np.abs(sizes - sizes.mean()).argmin()])
        self.change = self.request.resolve(self.data)

    def kept(self, name: str, make: Callable[[], _Run]) -> _Run:
        if not (figures := self.folder / f"{name}.json").exists():
            model, found = make()
            ju.save(model, self.folder / name)
            write(figures, json.dumps(found))
            print(self.folder.name, name, found, flush=True)
            return model, found
        return ju.load(self.folder / name, recipe=self.recipe), json.loads(figures.read_text())

    def scores(self, model: ju.Model) -> dict[str, Any]:
        return {"accuracy": accuracy(model, self.holdout), "forget_accuracy": accuracy(model, self.change.forget)}

    def trained(self, data: ju.Dataset, federation: Federation, seed: int, on_round: Any = None) -> _Run:
        simulation = Simulation(self.recipe, data, federation, seed, None)
        model = simulation.trained(on_round, progress=False)
        return model, self.scores(model) | {name: simulation.costs[name] for name in _COSTS}

    def reference(self, seed: int) -> _Run:
        curve: list[float] = []

        def measure(done: int, model: ju.Model) -> None:
            curve.append(accuracy(model, self.validation))

        model, found = self.trained(self.change.after, Federation(self.rounds, PER_ROUND), _REFERENCE + seed, measure)
        return model, found | {"rounds_to_within_2": 1 + int(np.argmax(np.array(curve) >= curve[-1] - 0.02))}

    def unlearned(self, original: ju.Model, seed: int, references: list[ju.Model]) -> _Run:
        result = ju.unlearn(original, self.data, self.request, validation=self.validation, seed=_LATER + seed)
        audit = partial(ju.audit.evaluate, original, data=self.data, request=self.request, holdout=self.holdout)
        # A direct check would overrule the attacks, so each runs alone.
        report = audit(result, references=references, verify=False)
        return result.model, {
            **{name: result.diagnostics[name] for name in (*_COSTS, "runs")},
            **self.scores(result.model),
            "status": result.status,
            "guarantee": result.guarantee.kind,
            "verdict": report.verdict,
            "failed": [check.name for check in report.checks if check.failure],
            "verified": audit(result, internals=False).verified,
            "verdict_of_original": audit(original, references=references, internals=False).verdict,
            "auc": {
                name: {"original": each.original.auc.value, "unlearned": each.unlearned.auc.value}
                for name, each in report.attacks.items()
            },
        }

    def request_of(self, seed: int, references: list[ju.Model]) -> dict[str, Any]:
        whole = Federation(self.rounds, PER_ROUND)
        original, before = self.kept(f"original {seed}", partial(self.trained, self.data, whole, seed))
        _, own = self.kept(f"default {seed}", partial(self.unlearned, original, seed, references))
        found = {"original": before, "default": own}
        for name, count in (("plain", PER_ROUND), ("plain with all clients", None)):
            plain = partial(self.trained, self.change.after, Federation(max(self.rounds // 5, 1), count), _LATER + seed)
            found[name] = self.kept(f"{name} {seed}", plain)[1]
        return found

    def measured(self, seeds: int, references: int) -> dict[str, Any]:
        retrains = [self.kept(f"retrain {seed}", partial(self.reference, seed)) for seed in range(references)]
        return {
            "rows": len(self.data),
            "forget_rows": len(self.change.forget),
            "retrains": [found for _, found in retrains],
            "requests": [self.request_of(seed, [model for model, _ in retrains]) for seed in range(seeds)],
        }


def main() -> None:
    parser = arguments(__doc__, "federated_leaving")
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="the folder that holds Fashion-MNIST's IDX files")
    parser.add_argument("--cases", nargs="+", choices=CASES, help="those already in the result file stay")
    parser.add_argument("--seeds", type=positive, default=3)
    parser.add_argument("--references", type=positive, default=8)
    parser.add_argument("--rounds", type=positive, help="of training, in place of each case's own")
    parser.add_argument("--checkpoints", type=Path, metavar="FOLDER", help="keeps finished work, to resume from")
    args = parser.parse_args()
    names = args.cases or [name for name in CASES if args.data or name.startswith("digits")]
    if not args.data and any(name.startswith("fashion") for name in names):
        parser.error("The cases on Fashion-MNIST need --data.")
    use_compilation_cache()
    cases = json.loads(args.out.read_text())["cases"] if args.out.exists() else {}
    for name in names:
        recipe, rounds, dirichlet = CASES[name]
        rows, validation, holdout = digits() if name.startswith("digits") else fashion(args.data)
        data = ju.federated.partition(rows, clients=CLIENTS, dirichlet=dirichlet)
        with tempfile.TemporaryDirectory() as scratch:
            case = Case(
                recipe, args.rounds or rounds, data, validation, holdout, (args.checkpoints or Path(scratch)) / name
            )
            cases[name] = case.measured(args.seeds, args.references)
        record(args.out, {"cases": cases})


if __name__ == "__main__":
    main()
