"""Class pruning, its controls and the short retrain, beside two federated retrains. Finished parts are kept.

Run: python -m benchmarks.federated cifar10 --data FOLDER
"""

import json
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import jaxunlearn as ju
from benchmarks.duel import accuracy
from benchmarks.federated_tasks import CLASSES, TASKS, Task
from benchmarks.record import RESULTS, ROOT, arguments, record
from jaxunlearn.audit.evaluation import Auditor
from jaxunlearn.audit.settings import Settings
from jaxunlearn.audit.verdict.exact import Verifier
from jaxunlearn.cli.cache import use_compilation_cache
from jaxunlearn.experiment.results.records import scalars
from jaxunlearn.federated.channels import no_rows
from jaxunlearn.federated.server.pruning import prune_at_random

# Those that the paper forgets.
FORGOTTEN = (9, 0, 5)
RETRAINS = {"retrain": 1, "second retrain": 2}
AUDITED = ("default", "pruning")
RELEARNING: dict[str, Any] = {"max_steps": 1000, "learning_rate": 1e-3}
_REQUEST_SEED = 3
_RATIOS, _DRAWS = [0.02, 0.05, 0.1, 0.2], 3
# The whole network is far dearer to run.
_WHOLE_RATIOS, _WHOLE_ROWS = [0.02, 0.05], 400


def methods(rounds: int, clients_per_round: int) -> dict[str, Any]:
    """For a federation with those settings. Pruning gets a third of its rounds, where the paper needs a ninth."""
    pruning = partial(ju.federated.ClassPruning, rounds=rounds // 3)
    short = partial(ju.federated.Restart, rounds=rounds // 7, clients_per_round=clients_per_round)
    return {
        "default": None,
        "pruning": pruning(),
        "random channels": pruning(channels="random"),
        "fine-tuning": pruning(ratio=0),
        "output reset": pruning(ratio=0, reset_output=True, rounds=0),
        "short retrain, shrunk": short(keep=0.3),
        "short retrain": short(),
    }


class Study:
    """Each part gives its figures, and leaves its model in the folder `kept` for later parts."""

    def __init__(self, task: Task, kept: Path) -> None:
        self.task, self._kept, self.methods = task, kept, methods(**task.federation)
        self._auditor = cache(self._new_auditor)

    def parts(self) -> Iterator[tuple[str, Callable[[], dict[str, Any]]]]:
        yield "original", self.original
        yield "schedules", self.schedules
        yield "pruning alone", self.pruning_alone
        for label in FORGOTTEN:
            yield from ((f"{label}: {name}", partial(self.retrained, label, name)) for name in RETRAINS)
            yield from ((f"{label}: {name}", partial(self.unlearned, label, name)) for name in self.methods)
            yield from ((f"{label}: audit of {name}", partial(self.audited, label, name)) for name in AUDITED)
        if self.task.whole is not None:
            yield "pruning alone, every layer", partial(self.pruning_alone, whole=True)

    def original(self) -> dict[str, Any]:
        model, curve = self._trained(self.task.data, 0)
        ju.save(model, self._kept / "original")
        return {"by_class": _by_class(model, self.task.holdout), "curve": curve}

    def schedules(self) -> dict[str, Any]:
        """Accuracy on validation rows if training had other lengths, which shows whether its own is stretched."""
        recipe, data, validation, _, federation, _ = self.task
        lengths = (round(federation["rounds"] * factor) for factor in (0.25, 0.5, 2))
        trained = {each: ju.federated.train(recipe, data, **federation | {"rounds": each}) for each in lengths}
        return {str(rounds): accuracy(model, validation) for rounds, model in trained.items()}

    def retrained(self, label: int, name: str) -> dict[str, Any]:
        model, curve = self._trained(self.task.data[self.task.data.y != label], RETRAINS[name])
        near = next(done for done, each in enumerate(curve, 1) if each >= curve[-1] - 0.02)
        return {"rounds": len(curve), "rounds_to_within_2": near, "curve": curve} | self._scored(model, label, name)

    def unlearned(self, label: int, name: str) -> dict[str, Any]:
        request, validation = ju.Request.classes([label]), self.task.validation
        original = self._model("original")
        result = ju.unlearn(
            original,
            self.task.data,
            request,
            self.methods[name],
            validation=validation,
            seed=_REQUEST_SEED,
            throw=False,
        )
        figures = scalars(result.diagnostics) | {"history": result.diagnostics.get("history", [])}
        figures |= {"method": repr(result.method), "status": result.status, "guarantee": result.guarantee.kind}
        if name == "default" and result.guarantee.kind == "exact":
            audit = original, result, self.task.data, request
            report = ju.audit.evaluate(*audit, holdout=self.task.holdout, internals=False)
            figures |= {"verified": report.verified, "verdict": report.verdict}
        return figures | self._scored(result.model, label, name)

    def audited(self, label: int, name: str) -> dict[str, Any]:
        report = self._auditor(label).report(self._model(f"{label} {name}"))
        checks = {each.name: {"failure": each.failure, **vars(each.figure)} for each in report.checks}
        return {"verdict": report.verdict, "findings": report.findings, "checks": checks}

    def pruning_alone(self, *, whole: bool = False) -> dict[str, Any]:
        """Each class's accuracy straight after pruning, which shows whether any channels belong to one class."""
        model, data, holdout, ratios = self._model("original"), self.task.data, self.task.holdout, _RATIOS
        if whole and self.task.whole is not None:
            model, data, holdout = self.task.whole(model)
            data, holdout, ratios = data[:_WHOLE_ROWS], holdout[:_WHOLE_ROWS], _WHOLE_RATIOS
        statistics = ju.federated.client_statistics(model, data, client="all", max_rows=256)
        model, rows = ju.federated.prune(model, statistics, [0], ratio=0), []
        for ratio in ratios:
            chosen = {label: ju.federated.prune(model, statistics, [label], ratio=ratio) for label in FORGOTTEN}
            drawn = (prune_at_random(model, no_rows(data.x), 1, ratio, seed) for seed in range(_DRAWS))
            tf_idf = {label: _by_class(each, holdout) for label, each in chosen.items()}
            rows.append({"ratio": ratio, "tf_idf": tf_idf, "random": [_by_class(each, holdout) for each in drawn]})
        return {"rows": len(holdout), "unpruned": _by_class(model, holdout), "ratios": rows}

    def _trained(self, data: ju.Dataset, seed: int) -> tuple[ju.Model, list[float]]:
        """With the accuracy on validation rows of its classes after each round."""
        validation, curve = self.task.validation[np.isin(self.task.validation.y, data.y)], []

        def measure(done: int, model: ju.Model) -> None:
            curve.append(accuracy(model, validation))

        return ju.federated.train(self.task.recipe, data, **self.task.federation, seed=seed, on_round=measure), curve

    def _scored(self, model: ju.Model, label: int, name: str) -> dict[str, Any]:
        """On test rows, which no method has seen."""
        if name in (*RETRAINS, *AUDITED):
            ju.save(model, self._kept / f"{label} {name}")
        unseen = self.task.holdout[self.task.holdout.y == label]
        target = ju.audit.relearn_target(self._model("original"), unseen)
        relearning = ju.audit.relearn_time(model, self.task.data, unseen, target, **RELEARNING)
        steps = {"relearn_steps": relearning.steps, "relearned": relearning.reached}
        return {"by_class": _by_class(model, self.task.holdout), **steps}

    def _model(self, name: str) -> ju.Model:
        return ju.load(self._kept / name, recipe=self.task.recipe)

    def _new_auditor(self, label: int) -> Auditor:
        """It does not verify an exact claim, since that would overrule the checks that we want to see."""
        references = [self._model(f"{label} {name}") for name in RETRAINS]
        request = self._model("original"), self.task.data, ju.Request.classes([label]), self.task.holdout
        return Auditor(*request, references, Settings(), Verifier(False))


def _by_class(model: ju.Model, rows: ju.Dataset) -> list[float]:
    return (np.bincount(rows.y, model.predict(rows) == rows.y, CLASSES) / np.bincount(rows.y)).tolist()


def main() -> None:
    parser = arguments(__doc__, data="cifar10/, or Fashion-MNIST's files")
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--checkpoints", type=Path, help="a folder that keeps activations and models between runs")
    args = parser.parse_args()
    use_compilation_cache()
    name = f"federated_{args.task}"
    out, kept = args.out or RESULTS / f"{name}.json", args.checkpoints or ROOT / "out" / name
    # Figures whose models are gone cannot be resumed.
    parts = json.loads(out.read_text())["parts"] if out.exists() and (kept / "original").exists() else {}
    kept.mkdir(parents=True, exist_ok=True)
    study = Study(TASKS[args.task](args.data, kept), kept)
    for title, part in study.parts():
        if title not in parts:
            parts[title] = part()
            print(title, json.dumps(parts[title]), flush=True)
            record(out, {"federation": study.task.federation, "relearning": RELEARNING, "parts": parts})


if __name__ == "__main__":
    main()
