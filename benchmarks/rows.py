"""Rows that a network has memorised: the default beside honest retrains, the short retrain and NegGrad+.

Run: python -m benchmarks.rows mlp --data FOLDER, or cnn. With --keep, it tries shares of the old weights instead.
"""

import dataclasses
import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import process_time
from typing import Any

import numpy as np
import optax

import jaxunlearn as ju
from benchmarks.record import RESULTS, arguments, positive, record, write
from jaxunlearn.audit.reference_models.shadows import Shadows

REFERENCES, UNSEEN = 8, 3000
HONEST, SHORT = "full retrain", "short retrain"
# Added to the original's seed for a request, whose retrain would otherwise resemble the original.
_LATER = 1000
_ATTACKS = ("u_lira", "lira_online")


def _sgd(steps: int) -> optax.GradientTransformation:
    return optax.chain(optax.add_decayed_weights(5e-4), optax.sgd(optax.cosine_decay_schedule(0.1, steps), 0.9))


RECIPES = {
    "mlp": ju.Recipe(lambda key: ju.nets.mlp((784, 128, 10), key=key), optax.adam(1e-3), epochs=200, batch_size=64),
    "cnn": ju.Recipe(lambda key: ju.nets.cnn(10, key=key, widths=(16, 32, 64)), _sgd, epochs=60, batch_size=64),
}
ROWS = {"mlp": 3000, "cnn": 1600}


def images(network: str, folder: Path) -> ju.Dataset:
    count = ROWS[network] + 2 * UNSEEN
    if network == "mlp":
        files = (folder / f"train-{kind}-ubyte.gz" for kind in ("images-idx3", "labels-idx1"))
        return ju.datasets.read_idx(*files)[:count]
    rows = ju.datasets.read_parquet(folder / "cifar10/train.parquet")[:count]
    return ju.Dataset(rows.x.reshape(count, 16, 2, 16, 2, 3).mean((2, 4)).round().astype(np.uint8), rows.y)


@dataclasses.dataclass(frozen=True)
class Default:
    """The default method, for a model that knows this recipe or, with None, does not."""

    recipe: ju.Recipe | None
    needs: frozenset[str] = frozenset()

    def check(self, model: ju.Model, change: ju.Change) -> None:
        pass

    def apply(self, model: ju.Model, change: ju.Change, context: ju.Context) -> ju.Outcome:
        model = model.replace(trained_by=self.recipe)
        return model.default_method(change).apply(model, change, context)


@dataclasses.dataclass
class Bench:
    """All seeds share the rows, the request and the shadows. Finished work is kept in `folder`, to resume from."""

    recipe: ju.Recipe
    data: ju.Dataset
    validation: ju.Dataset
    holdout: ju.Dataset
    folder: Path

    def __post_init__(self) -> None:
        self.request = ju.Request.rows(range(len(self.data) // 10))
        self._warm: set[str] = set()

    def kept(self, name: str, make: Callable[[], tuple[ju.Model, dict[str, Any]]]) -> tuple[ju.Model, dict[str, Any]]:
        if not (figures := self.folder / f"{name}.json").exists():
            model, found = make()
            ju.save(model, self.folder / name)
            write(figures, json.dumps(found))
        return ju.load(self.folder / name, recipe=self.recipe), json.loads(figures.read_text())

    def original(self, seed: int) -> ju.Model:
        return self.kept(f"original {seed}", lambda: (ju.train(self.recipe, self.data, seed=seed), {}))[0]

    def unlearned(self, name: str, method: Any, seed: int) -> tuple[ju.Model, dict[str, Any]]:
        def run() -> tuple[ju.Model, dict[str, Any]]:
            original, start = self.original(seed), process_time()
            options: dict[str, Any] = {"validation": self.validation, "seed": _LATER + seed, "throw": False}
            result = ju.unlearn(original, self.data, self.request, method, **options)
            found = {"seconds": process_time() - start, "first_call": name not in self._warm, "status": result.status}
            self._warm.add(name)
            return result.model, found | {"guarantee": result.guarantee.kind, "runs": result.diagnostics.get("runs")}

        return self.kept(f"{name} {seed}", run)

    def shadows(self, name: str, method: Any, count: int) -> Shadows:
        if not (file := self.folder / f"{name} {count} shadows.json").exists():
            options: dict[str, Any] = {"holdout": self.holdout, "validation": self.validation}
            options["cache"] = self.folder / "shadows"
            made = ju.audit.shadows(self.recipe, self.data, self.request, count=count, method=method, **options)
            write(file, json.dumps(vars(made), default=np.ndarray.tolist))
        fields = json.loads(file.read_text())
        return Shadows(**fields | {key: np.array(value) for key, value in fields.items() if isinstance(value, list)})

    def audited(self, name: str, seed: int, references: list[ju.Model], shadows: Shadows) -> dict[str, Any]:
        """The verdict is that of the attacks alone, since a direct check of an exact result would overrule them."""
        model, found = self.unlearned(name, None, seed)
        if "verdict" not in found:
            options: dict[str, Any] = {"holdout": self.holdout, "references": references, "shadows": shadows}
            report = ju.audit.evaluate(self.original(seed), model, self.data, self.request, verify=False, **options)
            attacks = report.attacks
            found |= {"verdict": report.verdict, "failed": [check.name for check in report.checks if check.failure]}
            found |= {f"{each}_auc": attacks[each].unlearned.auc.value for each in _ATTACKS if each in attacks}
            found |= {"original_auc": attacks["lira_online"].original.auc.value}
            found["accuracy"] = float(np.mean(model.predict(self.holdout) == self.holdout.y))
        if name == "default" and "verified" not in found:
            options = {"holdout": self.holdout, "trainer": self.recipe.shortened(), "trainer_seed": _LATER + seed}
            found["verified"] = ju.audit.evaluate(
                self.original(seed), model, self.data, self.request, **options
            ).verified
        write(self.folder / f"{name} {seed}.json", json.dumps(found))
        print(name, seed, found, flush=True)
        return {"method": name, "seed": seed} | found


def methods_of(recipe: ju.Recipe, keeps: list[float]) -> dict[str, Any]:
    if keeps:
        epochs = recipe.shortened().epochs
        return {f"keep {keep:g}": ju.deep.Restart(recipe, keep=keep, epochs=epochs) for keep in keeps}
    return {
        SHORT: ju.Retrain(recipe.shortened()),
        "default": Default(recipe),
        "default, with no recipe": Default(None),
        "NegGradPlus": ju.deep.NegGradPlus(),
    }


def measured(bench: Bench, methods: dict[str, Any], seeds: range, shadows: int) -> list[dict[str, Any]]:
    retrain = partial(bench.unlearned, HONEST, ju.Retrain(bench.recipe))
    for seed in seeds:
        for name, method in (({HONEST: ju.Retrain(bench.recipe)} if SHORT in methods else {}) | methods).items():
            bench.unlearned(name, method, seed)
    fitted = {}
    for name, method in methods.items():
        # A search that never meets its target takes longer than training the shadows did, and U-LiRA has little to add.
        hopeless = all(bench.unlearned(name, method, seed)[1]["status"] == "target_not_reached" for seed in seeds)
        skipped = hopeless and isinstance(method, ju.deep.NegGradPlus)
        fitted[name] = bench.shadows("none", None, shadows) if skipped else bench.shadows(name, method, shadows)
    # What an exact method leaves in a shadow is noise, whichever it is, so the short retrain's serve the full one too.
    fitted = ({HONEST: fitted[SHORT]} if SHORT in fitted else {}) | fitted
    # Each seed's references are the other seeds' honest retrains.
    others = {seed: [each for each in range(REFERENCES + 1) if each != seed][:REFERENCES] for seed in seeds}
    honest = {seed: retrain(seed)[0] for seed in range(REFERENCES + 1)}
    return [
        bench.audited(name, seed, [honest[each] for each in others[seed]], own)
        for name, own in fitted.items()
        for seed in seeds
    ]


def main() -> None:
    parser = arguments(__doc__, data="Fashion-MNIST's IDX files, or cifar10/train.parquet")
    parser.add_argument("network", choices=RECIPES)
    parser.add_argument("--seeds", type=positive, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--shadows", type=positive, default=16)
    parser.add_argument("--keep", type=float, nargs="+", default=[], help="shares of the old weights to try")
    parser.add_argument("--checkpoints", type=Path, metavar="FOLDER", help="keeps finished work, to resume from")
    args = parser.parse_args()
    recipe, rows, count = RECIPES[args.network], images(args.network, args.data), ROWS[args.network]
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.checkpoints or Path(scratch)) / args.network
        bench = Bench(recipe, rows[:count], rows[count:-UNSEEN], rows[-UNSEEN:], folder)
        seeds = range(args.first_seed, args.first_seed + args.seeds)
        requests = measured(bench, methods_of(recipe, args.keep), seeds, args.shadows)
    record(args.out or RESULTS / f"rows_{args.network}{'_keep' * bool(args.keep)}.json", {"requests": requests})


if __name__ == "__main__":
    main()
