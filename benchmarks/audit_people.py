"""How often the test of one person is wrong, and whether the bound on ε holds. Each request draws its own rows.

Run: python -m benchmarks.audit_people --task fashion --data FOLDER
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import optax
from scipy import special

import jaxunlearn as ju
from benchmarks.audit_pools import TASKS
from benchmarks.record import RESULTS, arguments, positive, record
from jaxunlearn.audit.reference_models.shadows import Shadows
from jaxunlearn.audit.reference_models.training import member_seeds, trained
from jaxunlearn.audit.scoring.rows import Groups, Roles, scored_rows
from jaxunlearn.audit.scoring.scores import Scores
from jaxunlearn.audit.settings import Settings
from jaxunlearn.audit.verdict import certificate, people
from jaxunlearn.cli.cache import use_compilation_cache

ROWS, HOLDOUT, REFERENCES, SHADOWS, HONEST, CROWD = 400, 250, 8, 16, 4, 20
# Whether a person's rows are each other's nearest neighbours, and whether their labels are wrong.
KINDS = {
    "random rows": (False, False),
    "similar rows": (True, False),
    "wrong labels": (False, True),
    "similar rows with wrong labels": (True, True),
}
SETTINGS = Settings(name_rows=True)
_ADAM = optax.adam(1e-2)


class Request(NamedTuple):
    """The scores of every model of one request.

    Attributes:
        kinds: That of each person.
        judge: A second original, which is not tested, but says whose rows are memorised.
        half: Signals half-way between the judge's and an honest retrain's.
    """

    kinds: list[str]
    roles: Roles
    shadows: Shadows
    references: list[Scores]
    honest: list[Scores]
    original: Scores
    judge: Scores
    half: Scores


def drawn(x: np.ndarray, y: np.ndarray, recipe: ju.Recipe, count: int, seed: int) -> Request:
    """A request of `count` people, of 1 to 5 rows each."""
    rng, kinds = np.random.default_rng([seed, count]), [list(KINDS)[(seed + at) % len(KINDS)] for at in range(count)]
    free, own, labels = rng.permutation(len(y))[:5000], [], []
    for similar, wrong in (KINDS[kind] for kind in kinds):
        order = np.linalg.norm(x[free] - x[free[0]], axis=1).argsort() if similar else np.arange(len(free))
        taken = order[: rng.integers(1, 6)]
        own.append(free[taken])
        labels.append(y.max() - y[own[-1]] if wrong else y[own[-1]])
        free = np.delete(free, taken)
    forget = sum(map(len, own))
    rest, unseen = free[: ROWS - forget], free[ROWS : ROWS + HOLDOUT]
    subjects = np.r_[np.repeat(np.arange(count), list(map(len, own))), np.full(len(rest), count)]
    data = ju.Dataset(x[np.concatenate([*own, rest])], np.concatenate([*labels, y[rest]]), subjects=subjects)
    holdout, request = (
        ju.Dataset(x[unseen], y[unseen], ids=ROWS + np.arange(HOLDOUT)),
        ju.Request.subjects(range(count)),
    )
    change = request.resolve(data)
    rows = scored_rows(change, request, holdout)
    retrains = ju.audit.references(recipe, data, request, count=REFERENCES + HONEST, seed=seed)
    original, judge = (each.model for each in trained(recipe, [data] * 2, member_seeds(seed, 2, "originals")))
    scores = [Scores.of(model, rows) for model in (*retrains, original, judge)]
    return Request(
        kinds,
        Roles.of(change, request, rows, classifies=True),
        ju.audit.shadows(recipe, data, request, holdout=holdout, count=SHADOWS, seed=seed),
        scores[:REFERENCES],
        scores[REFERENCES:-2],
        scores[-2],
        scores[-1],
        _between(scores[-1], scores[-3]),
    )


def _between(first: Scores, second: Scores) -> Scores:
    groups = (a._replace(signal=(a.signal + b.signal) / 2) for a, b in zip(first.groups, second.groups, strict=True))
    return Scores(Groups(*groups), first.classes)


def summary(requests: Sequence[Request]) -> dict[str, Any]:
    """Each model's standings by kind of person, the stated and the measured rates, and the bounds on ε."""
    standings: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    powers, rates, alarms, bounds = [], [], [], []
    for each in requests:
        owners = np.asarray(each.shadows.subjects)
        wrong = ~np.any([model.groups.forget.correct for model in each.honest], axis=0)
        memorised = np.bincount(owners, wrong & each.judge.groups.forget.correct) > 0
        models = [("honest retrain", model) for model in each.honest]
        for name, model in [*models, ("original", each.original), ("half of the signal", each.half)]:
            found = people.tested([model, each.original, *each.references], each.roles, each.shadows, SETTINGS).people
            for person in found.named:
                for kind in ("all", each.kinds[int(person.id)], *["memorised"][: int(memorised[int(person.id)])]):
                    standings[name][kind][person.standing] += 1
                if name == "original":
                    powers.append((person.power, person.signal_left is not None))
            if name == "honest retrain":
                rates.append(found.false_alarm_rate)
                alarms.append(found.still_exposed > 0)
        proved = certificate.epsilon([each.original] * 2 + each.references, each.shadows, None, SETTINGS)
        bounds += [proved.original] if memorised.any() else []
    stated, caught = np.array(powers).T
    bins = {f"{low}-{high}": (low <= stated) & (stated <= high) for low, high in itertools.pairwise((0, 0.2, 0.8, 1))}
    return {
        "requests": len(requests),
        "standings": standings,
        "stated_false_alarm_rate": np.mean(rates),
        "honest_audits": len(alarms),
        "honest_audits_with_an_alarm": int(np.sum(alarms)),
        "power": {
            name: {"people": int(rows.sum()), "stated": stated[rows].mean(), "measured": caught[rows].mean()}
            for name, rows in ({"all": stated >= 0} | bins).items()
            if rows.any()
        },
        "epsilon_of_the_original": {
            "requests_with_memorised_rows": len(bounds),
            "above_zero": int(np.count_nonzero(bounds)),
            "ceiling": proved.ceiling,
        },
    }


def known_mechanisms(repeats: int, trials: int, seed: int) -> dict[str, Any]:
    """Mechanisms whose ε is exactly 1. The Gaussian one's δ follows from Balle and Wang's (2018) formula."""
    rng, truth = np.random.default_rng(seed), np.repeat([[1.0], [0.0]], trials, axis=1)
    mechanisms = {
        "randomised response": (lambda: truth != (rng.random(truth.shape) < special.expit(-1)), 0.0),
        "Laplace": (lambda: rng.laplace(truth), 0.0),
        "Gaussian": (lambda: rng.normal(truth), float(special.ndtr(-0.5) - np.e * special.ndtr(-1.5))),
    }
    found = {}
    for name, (draw, delta) in mechanisms.items():
        bounds = np.array([ju.audit.epsilon_bound(*draw(), delta=delta) for _ in range(repeats)])
        found[name] = {"delta": delta, "median_bound": np.median(bounds), "above_the_truth": int(np.sum(bounds > 1))}
    return {"epsilon": 1, "repeats": repeats, "trials": trials, "mechanisms": found}


def recipe_for(x: np.ndarray, y: np.ndarray) -> ju.Recipe:
    sizes = [x.shape[1], 32, int(y.max()) + 1]
    return ju.Recipe(lambda key: ju.nets.mlp(sizes, key=key), _ADAM, epochs=60, batch_size=100)


def main() -> None:
    parser = arguments(__doc__, data="the IDX files of Fashion-MNIST, or adult/adult.data")
    parser.add_argument("--task", choices=TASKS, required=True)
    parser.add_argument("--people", type=positive, default=160, help="requests of one person")
    parser.add_argument("--crowds", type=positive, default=20, help=f"requests of {CROWD} people")
    args = parser.parse_args()
    use_compilation_cache()
    x, y = TASKS[args.task].load(args.data)
    recipe = recipe_for(x, y)
    figures = {
        name: summary([drawn(x, y, recipe, count, seed) for seed in range(requests)])
        for name, count, requests in (("one person", 1, args.people), (f"{CROWD} people", CROWD, args.crowds))
    }
    about = {"rows": ROWS, "references": REFERENCES, "shadows": SHADOWS}
    known = known_mechanisms(500, 1000, list(TASKS).index(args.task))
    record(args.out or RESULTS / f"audit_people_{args.task}.json", about | {"requests": figures, "known": known})


if __name__ == "__main__":
    main()
