"""One curve of unlearning time against retraining time, on generated data.

Run: python -m benchmarks.scaling rows --values 3000 30000 300000
"""

import argparse
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxunlearn as ju
from benchmarks import generated, needs
from benchmarks.duel import accuracies, class_removal, duel, side
from benchmarks.record import RESULTS, alone, arguments, positive, record

LINEAR_FEATURES, LINEAR_REQUEST = 100, 100
REQUEST_SHARDS, DEVICE_SHARDS = 20, 16
Point = dict[str, Any]


def linear(rows: int, features: int, repeats: int) -> Point:
    data = generated.logistic(rows, features)
    by = partial(side, ju.linear.fit(data), data, partial(generated.random_rows, data, LINEAR_REQUEST))
    retrains = {
        "a fit": by(ju.Retrain(lambda rows, seed: ju.linear.fit(rows))),
        "a fit that keeps no inverse": by(ju.Retrain(lambda rows, seed: ju.linear.fit(rows, cache=False))),
    }

    def quality(unlearned: Any, retrained: Any) -> dict[str, float]:
        return {"distance": float(np.linalg.norm(unlearned.coef - retrained.coef) / np.linalg.norm(retrained.coef))}

    return duel(by(ju.linear.Newton()), retrains, quality, repeats)


def by_rows(args: argparse.Namespace) -> tuple[str, list[Point]]:
    points = [{"value": rows} | linear(rows, LINEAR_FEATURES, args.repeats) for rows in args.values]
    return f"Logistic regression on {LINEAR_FEATURES} features; Newton forgets {LINEAR_REQUEST} rows", points


def by_features(args: argparse.Namespace) -> tuple[str, list[Point]]:
    points = [{"value": features} | linear(args.rows, features, args.repeats) for features in args.values]
    return f"Logistic regression on {args.rows:,} rows; Newton forgets {LINEAR_REQUEST}", points


def by_parameters(args: argparse.Namespace) -> tuple[str, list[Point]]:
    parts, points = generated.clusters(args.rows), []
    for width in args.values:
        recipe = generated.mlp_recipe(width, args.epochs)
        model = ju.train(recipe, parts[0])
        figures = class_removal(model, parts, None, ju.Retrain(recipe), args.repeats)
        points.append({"value": generated.parameters(model), "width": width} | figures)
    return f"An MLP, {args.epochs} epochs on {args.rows:,} rows; the default method forgets a class", points


class Sharded:
    """SISA against retraining one model on all the rows, which is what a user without shards would do."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.data, _, self.holdout = generated.clusters(args.rows)
        self.recipe, self.repeats = generated.mlp_recipe(args.width, args.epochs), args.repeats

    def fit(self, shards: int, mesh: Any = None) -> ju.sisa.Ensemble:
        return ju.sisa.fit(self.recipe, self.data, shards=shards, mesh=mesh)

    def point(self, ensemble: ju.sisa.Ensemble, request: Any, mesh: Any = None) -> Point:
        by, retrain = partial(side, ensemble, self.data, request), ju.Retrain(self.recipe)
        retrains = {"one device": by(retrain)}
        if mesh is not None and mesh.size > 1:
            retrains["all devices"] = by(retrain, mesh=mesh)
        return duel(by(None, mesh=mesh), retrains, partial(accuracies, self.holdout), self.repeats)

    def rows(self, count: int) -> Any:
        return partial(generated.random_rows, self.data, count)


def _sisa(args: argparse.Namespace) -> str:
    return f"SISA, MLPs of width {args.width}, {args.epochs} epochs on {args.rows:,} rows"


def by_request(args: argparse.Namespace) -> tuple[str, list[Point]]:
    job = Sharded(args)
    ensemble = job.fit(REQUEST_SHARDS)
    points = [{"value": count} | job.point(ensemble, job.rows(count)) for count in args.values]
    return f"{_sisa(args)}; {REQUEST_SHARDS} shards", points


def by_shards(args: argparse.Namespace) -> tuple[str, list[Point]]:
    job = Sharded(args)
    points = [{"value": shards} | job.point(job.fit(shards), job.rows(1)) for shards in args.values]
    return f"{_sisa(args)}; one row is forgotten", points


def on_devices(args: argparse.Namespace, count: int) -> Point:
    # It has to precede JAX's first use, so each count has a process. An accelerator ignores it.
    jax.config.update("jax_num_cpu_devices", count)
    job, mesh = Sharded(args), jax.sharding.Mesh(np.array(jax.devices()[:count]), ("devices",))
    ensemble = job.fit(DEVICE_SHARDS, mesh)
    shards = ensemble.placement(job.data)[0]

    def request(index: int) -> ju.Request:
        return ju.Request.rows([job.data.ids[shards == shard][index] for shard in range(DEVICE_SHARDS)])

    return {"value": count, "virtual": jax.default_backend() == "cpu"} | job.point(ensemble, request, mesh)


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
