"""SISA's joint head beside one model, the vote, ridge on random features, and a retrain of equal time.

With --validation it scores on the last sixth of the training rows, and tries several penalties for the head.

Run: python -m benchmarks.sisa_joint {mlp,cnn,adult} --data FOLDER
"""

import dataclasses
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import optax

import jaxunlearn as ju
from benchmarks import fashion_cnn
from benchmarks.audit_references import adult
from benchmarks.record import RESULTS, against, arguments, positive, record
from jaxunlearn.experiment.timing import Timing, measure, timed
from jaxunlearn.sisa.joint import sums
from jaxunlearn.training.comparison import same_weights

SHARDS = 20
PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)


def _cosine(steps: int) -> optax.GradientTransformation:
    return optax.adam(optax.cosine_decay_schedule(3e-3, steps))


def _mlp(*sizes: int) -> Callable[[jax.Array], ju.Model]:
    return lambda key: ju.nets.mlp(sizes, key=key)


RECIPES = {
    "mlp": ju.Recipe(_mlp(784, 128, 10), optax.adam(1e-3), epochs=10, batch_size=128),
    "cnn": ju.Recipe(lambda key: fashion_cnn.build(10, key=key), _cosine, epochs=6, batch_size=128),
    "adult": ju.Recipe(_mlp(108, 64, 32, 2), _cosine, epochs=10, batch_size=64),
}


def rows_of(task: str, folder: Path) -> list[ju.Dataset]:
    if task == "adult":
        return [ju.Dataset(*part) for part in adult(folder)]
    return [
        ju.datasets.read_idx(folder / f"{name}-images-idx3-ubyte.gz", folder / f"{name}-labels-idx1-ubyte.gz")
        for name in ("train", "t10k")
    ]


def scores(model: ju.Model, test: ju.Dataset) -> dict[str, float]:
    chances = np.asarray(model.probabilities(test), np.float64)
    loss = -np.log(chances[np.arange(len(test)), test.y].clip(1e-12)).mean()
    return {"accuracy": float(np.mean(chances.argmax(axis=1) == test.y)), "loss": float(loss)}


def flat(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows, np.float32).reshape(len(rows), -1)


def penalties(recipe: ju.Recipe, data: ju.Dataset) -> dict[str, Any]:
    split = len(data) * 5 // 6
    data, validation, found = data[:split], data[split:], {}
    ensemble = ju.sisa.fit(recipe, data, shards=SHARDS, head="joint")
    for penalty in PENALTIES:
        # Any request solves the head again.
        with mock.patch.object(sums, "_L2", penalty):
            found[str(penalty)] = scores(ju.unlearn(ensemble, data, ju.Request.rows([0])).model, validation)
    return {"rows": len(data), "penalties": found}


def controls(recipe: ju.Recipe, joint: Any, data: ju.Dataset, test: ju.Dataset, seed: int) -> dict[str, Any]:
    """The same shards without the head, and the same number of features without the training."""
    found = {}
    for name, aggregate in (("mean probability", "probability"), ("vote", "vote")):
        found[name] = scores(joint.replace(forward=dataclasses.replace(joint.forward, aggregate=aggregate)), test)
    idle = dataclasses.replace(recipe, optimizer=optax.sgd(0.0), epochs=1)
    found["untrained shards"] = scores(ju.sisa.fit(idle, data, shards=SHARDS, seed=seed, head="joint"), test)
    fourier = ju.pretrained.fit(flat, data, features=joint.state["head"].gain.size, seed=seed, batch_size=1024)
    return found | {"random Fourier features": scores(fourier, test)}


def on_disk(joint: Any, recipe: ju.Recipe, data: ju.Dataset, ids: np.ndarray) -> dict[str, Any]:
    """Each request follows a `ju.load`, and includes its commit."""
    seconds: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        ju.save(joint, folder)
        for row in ids:
            taken, result = timed(partial(ju.unlearn, ju.load(folder, recipe=recipe), data, ju.Request.rows([row])))
            seconds, data = [*seconds, taken], result.data
        size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    return {"requests": seconds, "bytes": size}


def in_equal_time(recipe_for: Callable[[int], ju.Recipe], data: ju.Dataset, seconds: float) -> tuple[int, Timing]:
    """A retrain with the number of epochs that comes nearest to that time, and at least one."""

    def run(epochs: int) -> tuple[int, Timing]:
        short = recipe_for(epochs)
        return epochs, measure({"short": lambda _: ju.train(short, data)}, repeats=1)["short"]

    one = run(1)
    return run(epochs) if (epochs := round(seconds / one[1].median)) > 1 else one


def rivals(recipe: ju.Recipe, data: ju.Dataset, seconds: float) -> dict[str, tuple[int, Timing]]:
    recipes: dict[str, Callable[[int], ju.Recipe]] = {
        "short retrain": lambda epochs: recipe.shortened(min(epochs / recipe.epochs, 0.99)),
        "short Adam": lambda epochs: dataclasses.replace(recipe, optimizer=_cosine, epochs=epochs),
    }
    return {name: in_equal_time(each, data, seconds) for name, each in recipes.items()}


def compared(recipe: ju.Recipe, data: ju.Dataset, test: ju.Dataset, seed: int, repeats: int) -> dict[str, Any]:
    fit = partial(ju.sisa.fit, recipe, shards=SHARDS, seed=seed, head="joint")
    joint, ids = fit(data), np.random.default_rng(seed).choice(data.ids, repeats + 4, replace=False)
    calls: dict[str, Callable[[int], Any]] = {
        "retrain": lambda _: ju.train(recipe, data, seed=seed),
        "request": lambda turn: ju.unlearn(joint, data, ju.Request.rows([ids[turn]])),
    }
    timings = measure(calls, repeats=repeats)
    result, share = timings["request"].value, timings["request"].median / timings["retrain"].median
    refit, fresh = timed(partial(fit, result.data))
    short = rivals(recipe, data, timings["request"].median)
    models = {"one model": timings["retrain"].value, "joint head": joint}
    models |= {name: timing.value for name, (_, timing) in short.items()}
    quality = {name: scores(model, test) for name, model in models.items()} | controls(recipe, joint, data, test, seed)
    known = joint.lineage
    assert known is not None
    return {
        "rows": len(data),
        "epochs": recipe.epochs,
        "features": joint.state["head"].gain.size,
        "quality": quality,
        **{name: timing.as_json() for name, timing in timings.items()},
        "equal_time": {name: {"epochs": epochs, "seconds": timing.median} for name, (epochs, timing) in short.items()},
        "fit": refit,
        "same_bits": same_weights(result.model, fresh),
        "logits_distance": float(np.abs(result.model.logits(test[:1000]) - fresh.logits(test[:1000])).max()),
        "cache_bytes": sum(known.checkpoints.read_bytes(name).nbytes for name in known.cache_names),
        "on_disk": on_disk(joint, recipe, data, ids[-3:]),
        "targets": [against("one row", 1 / share, 3, 10)],
    }


def main() -> None:
    parser = arguments(__doc__, data="the IDX files of Fashion-MNIST, or adult/adult.data", repeats=3)
    parser.add_argument("task", choices=RECIPES)
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--seeds", type=positive, default=3, help="for the accuracy of one model and of the head")
    parser.add_argument("--rows", type=positive, help="train on only the first so many")
    args = parser.parse_args()
    recipe, (data, test) = RECIPES[args.task], rows_of(args.task, args.data)
    data = data[: args.rows]
    suffix = "_validation" if args.validation else ""
    figures: dict[str, Any]
    if args.validation:
        figures = penalties(recipe, data)
    else:
        figures = compared(recipe, data, test, 0, args.repeats)
        trainers: dict[str, Any] = {
            "one model": ju.train,
            "joint head": partial(ju.sisa.fit, shards=SHARDS, head="joint"),
        }
        figures["by_seed"] = {
            name: [figures["quality"][name]["accuracy"]]
            + [scores(train(recipe, data, seed=seed), test)["accuracy"] for seed in range(1, args.seeds)]
            for name, train in trainers.items()
        }
        print({name: statistics.mean(each) for name, each in figures["by_seed"].items()})
    print(figures)
    record(args.out or RESULTS / f"sisa_joint_{args.task}{suffix}.json", figures)


if __name__ == "__main__":
    main()
