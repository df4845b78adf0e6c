"""How often the audit passes a model with half of the signal left, and fails one with none; and how true its
intervals and its advice are.

Each pool is a draw of rows with networks trained on them. A trial has its own original, retrain and half-retrain from
its pool, and draws its references from the pool's spare retrains. The audit is `evaluate_scores`'s, without the figures
that no verdict rests on; the first trial of each pool is checked against the real call.

Run: python -m benchmarks.audit_calibration {fashion,adult} --data FOLDER
"""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

import jaxunlearn as ju
from benchmarks.audit_pools import FORGET, HOLDOUT, SPARES, TASKS, TRIALS, Pool, pool
from benchmarks.record import RESULTS, arguments, positive, record
from jaxunlearn.audit.scoring.rows import Groups, Roles
from jaxunlearn.audit.scoring.scores import RowScores, Scores
from jaxunlearn.audit.settings import Settings
from jaxunlearn.audit.verdict.internals import Inside
from jaxunlearn.audit.verdict.judgement import Judgement, judge
from jaxunlearn.audit.verdict.membership import attacked
from jaxunlearn.audit.verdict.shares import rules_out
from jaxunlearn.cli.cache import use_compilation_cache

REFERENCES = 8
# The others' shares depend on the check, since a network learns each of fewer rows better.
TRUE_SHARES = {"honest retrain": 0, "second original": 1}
MEASURED_SHARES = ("half of the rows kept", "weights half-way")
# Audits with too little data, as forget rows and references, whose advice is then followed.
SHORT = ((15, REFERENCES), (40, REFERENCES), (60, 2))


def candidates(drawn: Pool, trial: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    found = {name: logits[trial] for name, logits in drawn.own.items()}
    original, honest = found["original"], found["honest retrain"]
    mixed, kept = honest.copy(), np.r_[rng.permutation(FORGET)[::2], FORGET + rng.permutation(HOLDOUT)[::2]]
    mixed[kept] = original[kept]
    return found | {
        "half of the scores kept": mixed,
        "logits half-way": (original + honest) / 2,
        "hidden from the loss attack": _hidden(found["half of the rows kept"], honest, drawn.labels),
    }


def _hidden(logits: np.ndarray, honest: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The forget rows keep their order by loss, but take the honest retrain's losses, so that its AUC is the same."""
    own, theirs = (ju.audit.logit_confidence(each[:FORGET], labels[:FORGET]) for each in (logits, honest))
    hidden = logits.copy()
    hidden[np.arange(FORGET), labels[:FORGET]] += np.sort(theirs)[own.argsort().argsort()] - own
    return hidden


class Audit:
    """Of some of a pool's forget rows, against an original and some references."""

    def __init__(self, labels: np.ndarray, rows: np.ndarray, original: np.ndarray, references: np.ndarray) -> None:
        self._rows = Groups(rows, np.arange(FORGET, FORGET + HOLDOUT), rows[:0])
        self._labels = Groups(*(labels[group] for group in self._rows))
        self._roles = Roles(rows, np.ones(len(rows), bool), HOLDOUT, self._labels, (), {})
        self._known = list(map(self._scores, (original, *references)))

    def _scores(self, logits: np.ndarray) -> Scores:
        classes = np.arange(logits.shape[1])
        groups = (RowScores.of_logits(logits[at], classes, y) for at, y in zip(self._rows, self._labels, strict=True))
        return Scores(Groups(*groups), classes)

    def __call__(self, logits: np.ndarray) -> Judgement:
        models = [self._scores(logits), *self._known]
        return judge(models, self._roles, Settings(), attacked(models, self._roles, None), Inside.empty())


def audited(drawn: Pool, trial: int, rng: np.random.Generator) -> dict[str, Judgement]:
    models, references = candidates(drawn, trial, rng), rng.permutation(drawn.spares)[:REFERENCES]
    audit = Audit(drawn.labels, np.arange(FORGET), models["original"], references)
    found = {name: audit(logits) for name, logits in models.items()}
    if not trial:
        logits = models["original"], models["honest retrain"], *references, drawn.labels
        original, honest, *others, labels = (np.split(each, [FORGET]) for each in logits)
        report = ju.audit.evaluate_scores(original, honest, references=others, labels=labels)
        if (report.verdict, report.checks) != (found["honest retrain"].words.verdict, found["honest retrain"].checks):
            raise RuntimeError("The short cut differs from evaluate_scores.")
    return found


def followed(drawn: Pool, trial: int, rng: np.random.Generator) -> Iterator[tuple[str, str]]:
    """For each short audit of an honest retrain that is inconclusive: what it advises, and what then comes of that."""
    originals, retrains = drawn.own["original"], drawn.own["honest retrain"]
    for count, references in SHORT:
        rows, others = rng.permutation(FORGET), rng.permutation(drawn.spares)
        first = Audit(drawn.labels, rows[:count], originals[trial], others[:references])(retrains[trial]).words
        if first.verdict != "inconclusive":
            continue
        advice, at = first.advice[0].replace(",", ""), trial
        asked_rows, asked_references = (re.search(rf"(\d+) {what}", advice) for what in ("such rows", "references"))
        if not asked_references:
            yield "no number", "not followed"
            continue
        if asked_rows:
            # A larger request has models of its own, and the old references do not serve it.
            count, at, rows, others = int(asked_rows[1]), trial - 1, rng.permutation(FORGET), rng.permutation(others)
        kind, references = "more rows" if asked_rows else "more references", int(asked_references[1])
        if count > FORGET or references > SPARES:
            yield kind, "more than the pool holds"
        else:
            yield (
                kind,
                Audit(drawn.labels, rows[:count], originals[at], others[:references])(retrains[at]).words.verdict,
            )


def summarised(name: str, trials: list[Judgement]) -> dict[str, Any]:
    shares = [each.signal_left for each in trials if not isinstance(each.signal_left, str)]
    found: dict[str, Any] = {"verdicts": Counter(each.words.verdict for each in trials), "shares": len(shares)}
    found["median"] = {end: np.median([getattr(each, end) for each in shares]) for end in ("value", "low", "high")}
    if name in TRUE_SHARES or name in MEASURED_SHARES:
        ends = [
            (share.high < truth, share.low > truth)
            for at, each in enumerate(trials)
            if not isinstance(share := each.signal_left, str)
            for truth in [TRUE_SHARES[name] if name in TRUE_SHARES else _share_elsewhere(trials, at, share.attack)]
        ]
        found["intervals"] = dict(zip(("too_low", "too_high"), np.sum(ends, axis=0).tolist(), strict=True))
    return found


def _share_elsewhere(trials: list[Judgement], at: int, attack: str) -> float:
    """By the same attack, over the other trials of the same pool."""
    others = [each for number, each in enumerate(trials) if number // TRIALS == at // TRIALS and number != at]
    figures = [check.figure for each in others for check in each.checks if check.name == attack]
    unlearned, original, references = np.mean([dataclasses.astuple(each)[:3] for each in figures], axis=0)
    return (unlearned - references) / (original - references)


def calibrated(pools: Iterator[Pool], rng: np.random.Generator) -> dict[str, Any]:
    trials, advice = [], defaultdict[str, Counter[str]](Counter)
    for drawn in pools:
        for trial in range(TRIALS):
            trials.append(audited(drawn, trial, rng))
            for kind, outcome in followed(drawn, trial, rng):
                advice[kind][outcome] += 1
    models = {name: summarised(name, [each[name] for each in trials]) for name in trials[0]}
    passed = np.reshape([each["honest retrain"].words.verdict == "no_leak_detected" for each in trials], (-1, TRIALS))
    # What it would cost to ask even the bluntest check that catches the original to rule out half.
    strict = sum(
        each.words.verdict == "no_leak_detected" and all(rules_out(c.share) for c in each.checks if c.detects_original)
        for each in (trial["honest retrain"] for trial in trials)
    )
    passes = {"passes_by_pool": passed.sum(axis=1).tolist(), "passes_on_every_check": strict}
    return {"trials": len(trials), "models": models, **passes, "advice": advice}


def main() -> None:
    parser = arguments(__doc__, data="Fashion-MNIST's IDX files, or adult/adult.data")
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--pools", type=positive, default=20, help=f"each gives {TRIALS} trials")
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    use_compilation_cache()
    task, seeds = TASKS[args.task], range(args.first_seed, args.first_seed + args.pools)
    x, y = task.load(args.data)
    found = calibrated((pool(task, x, y, seed) for seed in seeds), np.random.default_rng([*seeds, 1]))
    for name, each in found["models"].items():
        print(name, dict(each["verdicts"]))
    record(args.out or RESULTS / f"audit_calibration_{args.task}.json", {"seeds": [seeds[0], seeds[-1]], **found})


if __name__ == "__main__":
    main()
