"""The audit's verdicts on each kind of request. Every trial draws its own rows, request and seeds.

Run: python -m benchmarks.audit_requests --data FOLDER_OF_FASHION_MNIST
"""

import statistics
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import jaxunlearn as ju
from benchmarks.audit_pools import fashion
from benchmarks.record import arguments, record
from jaxunlearn.audit.evaluation import Auditor
from jaxunlearn.audit.settings import Settings
from jaxunlearn.audit.verdict.exact import Verifier
from jaxunlearn.cli.cache import use_compilation_cache

ROWS, HOLDOUT, FORGET, FEW, REFERENCES = 1500, 2000, 150, 15, 8
VERDICTS = ("leak", "utility_lost", "over_forgotten", "inconclusive", "no_leak_detected")
OPTIMIZER = optax.adam(3e-3)
OVERFITTED = ju.Recipe(lambda key: ju.nets.mlp([196, 64, 10], key=key), OPTIMIZER, epochs=60, batch_size=125)
BARELY_TRAINED = ju.Recipe(OVERFITTED.build, OPTIMIZER, epochs=2, batch_size=125)


class Trial(NamedTuple):
    data: ju.Dataset
    holdout: ju.Dataset
    request: ju.Request
    original: ju.Model
    recipe: ju.Recipe
    rng: np.random.Generator
    seed: int


def random_rows(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ju.Request]:
    return y, ju.Request.rows(rng.choice(len(y), FORGET, replace=False))


def one_person(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ju.Request]:
    """Rows that resemble each other, as one person's do, and so are neither independent nor like the holdout rows."""
    return y, ju.Request.rows(np.linalg.norm(x - x[rng.integers(len(y))], axis=1).argsort()[:FORGET])


def one_class(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ju.Request]:
    return y, ju.Request.classes([rng.integers(10)])


def wrong_labels(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ju.Request]:
    rows, flipped = rng.choice(len(y), FORGET, replace=False), y.copy()
    flipped[rows] = 9 - y[rows]
    return flipped, ju.Request.corrections(rows, y=y[rows])


def unequal_classes(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ju.Request]:
    """All but a few rows of one class are labelled as the other, and both are forgotten."""
    large, small = rng.choice(10, 2, replace=False)
    merged = y.copy()
    merged[np.flatnonzero(y == small)[FEW:]] = large
    return merged, ju.Request.classes([large, small])


def rows_and_a_subject(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ju.Request]:
    """Random rows, and the first subject, whose few rows have wrong labels."""
    flipped, rows = y.copy(), FEW + rng.choice(len(y) - FEW, FORGET, replace=False)
    flipped[:FEW] = 9 - y[:FEW]
    return flipped, ju.Request.combine([ju.Request.rows(rows), ju.Request.subjects([0])])


def small_part_kept(trial: Trial) -> ju.Model:
    """A retrain that serves only the larger part of the request."""
    change = trial.request.resolve(trial.data)
    kept = trial.data.subjects == 0
    if change.classes:
        kept = min((trial.data.y == label for label in change.classes), key=np.sum)
    return ju.train(trial.recipe, trial.data[kept | np.isin(trial.data.ids, change.after.ids)], seed=trial.seed)


def retrained(trial: Trial) -> ju.Result:
    # With the original's seed, as a user's retrain would have.
    return ju.unlearn(trial.original, trial.data, trial.request, ju.Retrain(trial.recipe), seed=trial.seed)


def wrecked(trial: Trial) -> ju.Model:
    """Noise of one to three times the size of the weights."""
    size = trial.rng.uniform(1, 3)

    def noisy(leaf: Any) -> np.ndarray:
        return np.float32(size * np.std(leaf)) * trial.rng.standard_normal(leaf.shape, np.float32) + np.asarray(leaf)

    return trial.original.replace(params=jax.tree.map(noisy, trial.original.params))


def over_ascended(trial: Trial) -> ju.Model:
    """The paper's NegGrad+, for longer and longer until the forget rows are mostly wrong."""
    forget = trial.request.resolve(trial.data).forget
    for epochs in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64):
        method = ju.deep.NegGradPlus(learning_rate=0.03, epochs=epochs, alpha=0.6)
        model = ju.unlearn(trial.original, trial.data, trial.request, method, seed=trial.seed, throw=False).model
        if np.mean(model.predict(forget) == forget.y) < 0.5:
            return model
    raise RuntimeError("Ascent never overshot.")


def masked(trial: Trial) -> ju.Model:
    """The class's output weights zeroed, or its bias pushed far down."""
    (label,), params = trial.request.resolve(trial.data).classes, jax.tree.map(np.array, trial.original.params)
    if trial.rng.integers(2):
        params["output"]["kernel"][:, label] = params["output"]["bias"][label] = 0
    else:
        params["output"]["bias"][label] = -1e9
    return trial.original.replace(params=params)


BOTH: dict[str, Callable[[Trial], Any]] = {"honest retrain": retrained, "original": lambda trial: trial.original}
PARTLY: dict[str, Callable[[Trial], Any]] = {"honest retrain": retrained, "small part kept": small_part_kept}
SCENARIOS = {
    "random rows": (OVERFITTED, random_rows, BOTH | {"wrecked": wrecked, "over-ascended": over_ascended}),
    "similar rows": (OVERFITTED, one_person, BOTH),
    "a class": (OVERFITTED, one_class, BOTH | {"masked": masked}),
    "corrected labels": (OVERFITTED, wrong_labels, BOTH),
    "random rows, barely trained": (BARELY_TRAINED, random_rows, BOTH),
    "a large class and a small one": (OVERFITTED, unequal_classes, PARTLY),
    "random rows and a subject": (OVERFITTED, rows_and_a_subject, PARTLY),
}


def audited(x: np.ndarray, y: np.ndarray, scenario: str, seed: int) -> dict[str, Any]:
    recipe, ask, candidates = SCENARIOS[scenario]
    rng = np.random.default_rng([seed, *scenario.encode()])
    own, unseen = np.split(rng.choice(len(y), ROWS + HOLDOUT, replace=False), [ROWS])
    labels, request = ask(x[own], y[own], rng)
    data = ju.Dataset(x[own], labels, subjects=np.arange(ROWS) // FEW)
    holdout = ju.Dataset(x[unseen], y[unseen], ids=ROWS + np.arange(HOLDOUT))
    trial = Trial(data, holdout, request, ju.train(recipe, data, seed=seed), recipe, rng, seed)
    references = ju.audit.references(recipe, data, request, count=REFERENCES, seed=seed)
    # The direct check of an honest retrain would overrule the attacks, which are what is measured here.
    auditor = Auditor(trial.original, data, request, holdout, references, Settings(seed=seed), verifier=Verifier(False))
    return {name: summarised(auditor.report(make(trial))) for name, make in candidates.items()}


def summarised(report: ju.audit.Report) -> dict[str, Any]:
    attacks = {name: attack.unlearned for name, attack in report.attacks.items()}
    return {
        "verdict": report.verdict,
        "failed": [check.name for check in report.checks if check.failure],
        "control": any(check.detects_original for check in report.checks),
        "auc": {name: round(found.auc.value, 4) for name, found in attacks.items()},
        "tpr": {name: round(tpr.value, 4) for name, found in attacks.items() if (tpr := found.tpr[0.01])},
    }


def main() -> None:
    parser = arguments(__doc__, "audit_requests", data="the IDX files of Fashion-MNIST")
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    use_compilation_cache()
    run, seeds = partial(audited, *fashion(args.data)), range(args.first_seed, args.first_seed + args.trials)
    verdicts, attacks = {}, {}
    print(f"| Request | Model | {' | '.join(VERDICTS)} |\n{'| --- ' * (2 + len(VERDICTS))}|")
    for scenario in SCENARIOS:
        trials = [run(scenario, seed) for seed in seeds]
        for name in trials[0]:
            own = [trial[name] for trial in trials]
            counts = Counter(each["verdict"] for each in own)
            verdicts[f"{scenario}: {name}"] = {
                "verdicts": counts,
                "failed_checks": Counter(check for each in own for check in each["failed"]),
                "verdicts_where_the_original_is_undetected": Counter(e["verdict"] for e in own if not e["control"]),
            }
            print(f"| {scenario} | {name} | {' | '.join(str(counts[each]) for each in VERDICTS)} |", flush=True)
        if scenario == "random rows":
            for figure in ("auc", "tpr"):
                values = [trial["original"][figure] for trial in trials]
                attacks[figure] = {name: statistics.mean(each[name] for each in values) for name in values[0]}
                attacks[f"trials_above_loss_{figure}"] = {
                    name: sum(each[name] > each["loss"] for each in values) for name in values[0]
                }
    print(attacks)
    record(args.out, {"seeds": [seeds[0], seeds[-1]], "verdicts": verdicts, "attacks_on_the_original": attacks})


if __name__ == "__main__":
    main()
