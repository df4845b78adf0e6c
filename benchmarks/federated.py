"""A federated config's methods beside federated retraining, for one class and for two. Finished parts are kept.

Run: python -m benchmarks.federated configs/federated_cifar10_resnet.toml --data FOLDER [--biases 0.1 0.9]
"""

import argparse
import json
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

import jaxunlearn as ju
from benchmarks.record import RESULTS, record
from jaxunlearn.cli.cache import use_compilation_cache
from jaxunlearn.experiment.config.file import read_config
from jaxunlearn.experiment.config.models.federated import Federated
from jaxunlearn.experiment.results.records import scalars
from jaxunlearn.experiment.run import Experiment
from jaxunlearn.experiment.timing import timed
from jaxunlearn.federated.model import Federation
from jaxunlearn.federated.simulation import Simulation

# Rounds between measurements of the retraining.
STRIDE = 4
BIAS_METHODS = ("default", "pruning alone (the paper)", "Fisher forgetting")


class Bench:
    def __init__(self, experiment: Experiment, kept: Path | None) -> None:
        assert isinstance(experiment.config.model, Federated)
        assert experiment.split.validation is not None
        self.kind, self.seed, self._kept = experiment.config.model, experiment.config.seed, kept
        self.data, self.holdout = experiment.split.training, experiment.split.holdout
        self.validation, self.recipe = experiment.split.validation, self.kind.recipe(experiment.split)
        self.methods = {entry.title: entry.build() for entry in experiment.config.methods}

    @cached_property
    def original(self) -> ju.Model:
        if self._kept is not None and self._kept.exists():
            return ju.load(self._kept, recipe=self.recipe)
        model = ju.federated.train(self.recipe, self.data, **self.kind.federation, seed=self.seed)
        if self._kept is not None:
            ju.save(model, self._kept)
        return model

    def removal(self, classes: list[int]) -> dict[str, Any]:
        rows = {"original": self.scores(self.original, classes), "retraining": self.retraining(classes)}
        return rows | {title: self.unlearned(title, self.data, classes, inside=True) for title in self.methods}

    def biased(self, bias: float, classes: list[int]) -> dict[str, Any]:
        """The same model, with its rows dealt out anew for the request."""
        data = ju.federated.partition(self.data, clients=self.kind.clients, bias=bias, seed=self.seed)
        return {title: self.unlearned(title, data, classes, inside=False) for title in BIAS_METHODS}

    def retraining(self, classes: list[int]) -> dict[str, Any]:
        after, federation = ju.Request.classes(classes).resolve(self.data).after, Federation(**self.kind.federation)
        simulation, models = Simulation(self.recipe, after, federation, self.seed, None), {}

        def keep(done: int, model: ju.Model) -> None:
            if done % STRIDE == 0 or done == federation.rounds:
                models[done] = model

        seconds, model = timed(partial(simulation.trained, keep, progress=False))
        others = self.validation[~np.isin(self.validation.y, classes)]
        history = [
            {"round": done, "accuracy": float(np.mean(each.predict(others) == others.y)), "class_accuracy": 0.0}
            for done, each in models.items()
        ]
        near = next(each["round"] for each in history if each["accuracy"] >= history[-1]["accuracy"] - 0.02)
        # It may have got there in any round since the measurement before; the earliest is the least flattering.
        needed = {"rounds_to_within_2": max(1, near - STRIDE + 1), "seconds": seconds, "history": history}
        return self.scores(model, classes) | self.inside(model, classes) | simulation.server.traffic | needed

    def unlearned(self, title: str, data: ju.Dataset, classes: list[int], *, inside: bool) -> dict[str, Any]:
        request, method = ju.Request.classes(classes), self.methods[title]
        result = ju.unlearn(
            self.original, data, request, method, seed=self.seed, validation=self.validation, throw=False
        )
        row = scalars(result.diagnostics) | {"history": result.diagnostics.get("history", [])}
        row |= {"status": result.status, "seconds": result.seconds} | self.scores(result.model, classes)
        print(f"{classes} {title}: {result}", flush=True)
        return row | (self.inside(result.model, classes) if inside else {})

    def scores(self, model: ju.Model, classes: list[int]) -> dict[str, Any]:
        """On holdout rows, which no method has seen."""
        right, y = model.predict(self.holdout) == self.holdout.y, self.holdout.y
        by_class = np.bincount(y, right) / np.bincount(y)
        return {
            "by_class": by_class.tolist(),
            "class_accuracy": float(by_class[classes].max()),
            "accuracy": float(right[~np.isin(y, classes)].mean()),
        }

    def inside(self, model: ju.Model, classes: list[int]) -> dict[str, Any]:
        members, unseen = (rows[np.isin(rows.y, classes)] for rows in (self.data, self.holdout))
        losses = [ju.audit.per_sample_loss(model, rows) for rows in (members[: len(unseen)], unseen)]
        target = ju.audit.relearn_target(self.original, unseen)
        relearning = ju.audit.relearn_time(model, self.data, unseen, target, max_steps=100, learning_rate=3e-4)
        return {
            "attack_accuracy": ju.audit.loss_attack(*losses).accuracy,
            "relearn_steps": relearning.steps,
            "relearned": relearning.reached,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--data", type=Path, default=Path())
    parser.add_argument("--biases", type=float, nargs="*", default=[])
    parser.add_argument("--model", type=Path, help="a folder that keeps the original model between runs")
    parser.add_argument("--out", type=Path, help="by default, named after the config in benchmarks/results")
    args = parser.parse_args()
    use_compilation_cache()

    experiment, out = (
        Experiment.load(read_config(args.config), args.data),
        args.out or RESULTS / f"{args.config.stem}.json",
    )
    bench, one = Bench(experiment, args.model), [int(label) for label in experiment.change.classes]
    settings = experiment.config.model_dump(mode="json", exclude_none=True)
    # A config does not say what "default" stands for, so runs of another default must not be resumed.
    settings["default"] = repr(ju.federated.ClassPruning())
    saved = json.loads(out.read_text()) if out.exists() else {"config": settings, "parts": {}}
    if saved["config"] != settings:
        parser.error(f"{out} holds runs of another config. Delete it, or pass --out.")
    parts = {"one class": partial(bench.removal, one), "two classes": partial(bench.removal, [0, *one])}
    parts |= {f"bias {bias}": partial(bench.biased, bias, one) for bias in args.biases}
    for name, part in parts.items():
        if name not in saved["parts"]:
            saved["parts"][name] = part()
            record(out, {"config": settings, "parts": saved["parts"]})


if __name__ == "__main__":
    main()
