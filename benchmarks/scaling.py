"""One curve of unlearning time against retraining time, by `ju.benchmark` on generated data.

Run: python -m benchmarks.scaling rows --values 3000 30000 300000
"""

import argparse
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxunlearn as ju
from benchmarks import generated, needs
from benchmarks.duel import already, class_removal, duels
from benchmarks.record import RESULTS, alone, arguments, positive, record

LINEAR_FEATURES, LINEAR_REQUEST = 100, 100
REQUEST_SHARDS, DEVICE_SHARDS = 20, 16
Point = dict[str, Any]


def _valued(values: list[int], points: list[Point]) -> list[Point]:
    return [{"value": value} | point for value, point in zip(values, points, strict=True)]


def linear(rows: list[int], features: int, repeats: int) -> list[Point]:
    def fit(data: ju.Dataset, seed: int, *, cache: bool = True) -> ju.Model:
        return ju.linear.fit(data, cache=cache)

    def distance(unlearned: Any, retrained: Any) -> dict[str, float]:
        return {"distance": float(np.linalg.norm(unlearned.coef - retrained.coef) / np.linalg.norm(retrained.coef))}

    data, request = generated.logistic(max(rows), features), _random_rows(LINEAR_REQUEST)
    retrain = {"a fit": fit, "a fit that keeps no inverse": partial(fit, cache=False)}
    return duels(fit, data, request, ju.linear.Newton(), rows=rows, retrain=retrain, metrics=distance, repeats=repeats)


def _random_rows(count: int) -> Any:
    return partial(generated.random_rows, count=count, seed=0)


def by_rows(args: argparse.Namespace) -> tuple[str, list[Point]]:
    points = _valued(args.values, linear(args.values, LINEAR_FEATURES, args.repeats))
    return f"Logistic regression on {LINEAR_FEATURES} features; Newton forgets {LINEAR_REQUEST} rows", points


def by_features(args: argparse.Namespace) -> tuple[str, list[Point]]:
    points = [{"value": features} | linear([args.rows], features, args.repeats)[0] for features in args.values]
    return f"Logistic regression on {args.rows:,} rows; Newton forgets {LINEAR_REQUEST}", points


def by_parameters(args: argparse.Namespace) -> tuple[str, list[Point]]:
    parts, points = generated.clusters(args.rows), []
    for width in args.values:
        recipe = generated.mlp_recipe(width, args.epochs)
        size = generated.parameters(jax.eval_shape(recipe.build, jax.random.key(0)))
        points.append({"value": size, "width": width} | class_removal(recipe, parts, None, args.repeats))
    return f"An MLP, {args.epochs} epochs on {args.rows:,} rows; the default method forgets a class", points


class Sharded:
    """SISA against retraining one model on all the rows, which is what a user without shards would do."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.data, _, self.holdout = generated.clusters(args.rows)
        self.recipe, self.repeats = generated.mlp_recipe(args.width, args.epochs), args.repeats

    def fit(self, shards: int, mesh: Any = None) -> ju.sisa.Ensemble:
        return ju.sisa.fit(self.recipe, self.data, shards=shards, mesh=mesh)

    def points(self, ensemble: ju.sisa.Ensemble, requests: list[Any], mesh: Any = None) -> list[Point]:
        retrain: dict[str, Any] = {"one device": lambda data, seed: ju.train(self.recipe, data, seed=seed)}
        if mesh is not None and mesh.size > 1:
            retrain["all devices"] = self.recipe
        options = {"meshes": [mesh], "holdout": self.holdout, "retrain": retrain, "repeats": self.repeats}
        return duels(already(ensemble), self.data, requests, **options)


def _sisa(args: argparse.Namespace) -> str:
    return f"SISA, MLPs of width {args.width}, {args.epochs} epochs on {args.rows:,} rows"


def by_request(args: argparse.Namespace) -> tuple[str, list[Point]]:
    job = Sharded(args)
    points = job.points(job.fit(REQUEST_SHARDS), [_random_rows(count) for count in args.values])
    return f"{_sisa(args)}; {REQUEST_SHARDS} shards", _valued(args.values, points)


def by_shards(args: argparse.Namespace) -> tuple[str, list[Point]]:
    job = Sharded(args)
    points = [{"value": shards} | job.points(job.fit(shards), [_random_rows(1)])[0] for shards in args.values]
    return f"{_sisa(args)}; one row is forgotten", points


def on_devices(args: argparse.Namespace, count: int) -> Point:
    # It has to precede JAX's first use, so each count has a process. An accelerator ignores it.
    jax.config.update("jax_num_cpu_devices", count)
    job, mesh = Sharded(args), jax.sharding.Mesh(np.array(jax.devices()[:count]), ("devices",))
    ensemble = job.fit(DEVICE_SHARDS, mesh)
    shards = ensemble.placement(job.data)[0]
    request = ju.Request.rows([job.data.ids[shards == shard][0] for shard in range(DEVICE_SHARDS)])
    return {"value": count, "virtual": jax.default_backend() == "cpu"} | job.points(ensemble, [request], mesh)[0]


def by_devices(args: argparse.Namespace) -> tuple[str, list[Point]]:
    found, counts = needs.hardware(), args.values
    if found["backend"] == "cpu":
        note = f"The devices are virtual, and all share the same {found['cores']} cores"
    else:
        most = len(found["devices"])
        counts = sorted({min(count, most) for count in counts})
        note = f"This machine has {most} of them, and larger counts were not run"
    points = [alone(on_devices, args, count) for count in counts]
    return f"{_sisa(args)}; a row from each of {DEVICE_SHARDS} shards is forgotten. {note}", points


CURVES = {
    "rows": by_rows,
    "features": by_features,
    "parameters": by_parameters,
    "request": by_request,
    "shards": by_shards,
    "devices": by_devices,
}


def main() -> None:
    parser = arguments(__doc__, repeats=3)
    parser.add_argument("axis", choices=CURVES)
    parser.add_argument("--values", type=positive, nargs="+", required=True, help="for parameters, the MLP's widths")
    parser.add_argument("--rows", type=positive, default=20_000, help="unless they are the axis")
    parser.add_argument("--width", type=positive, default=128, help="of SISA's MLPs")
    parser.add_argument("--epochs", type=positive, default=10)
    args = parser.parse_args()
    args.values = sorted(set(args.values))
    setting, points = CURVES[args.axis](args)
    record(args.out or RESULTS / f"scaling_{args.axis}.json", {"axis": args.axis, "setting": setting, "points": points})


if __name__ == "__main__":
    main()
