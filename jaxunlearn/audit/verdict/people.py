"""The test of each person and of each row: is the model's signal on them one that an honest retrain would give?

The references say where an honest retrain lies. The shadows without the person add to what is known of its spread, and
those with the person say what training on them does.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, get_args

import numpy as np
from scipy import stats

from jaxunlearn.audit.reference_models.shadows import Shadows
from jaxunlearn.audit.reporting.figures import Check, Figure, People, Person, Standing
from jaxunlearn.audit.scoring.rows import FEWEST_ROWS, Roles
from jaxunlearn.audit.scoring.scores import Scores, stacked
from jaxunlearn.audit.settings import Settings
from jaxunlearn.audit.verdict.checks import ORIGINAL, REFERENCES, UNLEARNED

# Of an audit's alpha. The checks of groups of rows get the rest.
ALPHA_SHARE = 0.5
# Shares of the original's signal: one that is of no account however sure, and one that must be ruled out.
_MARGIN, _MOST_LEFT = 0.05, 0.5
# In standard deviations of a retrain: training that surely moves a signal by less never exposed the person.
_FAINT = 1.5
_SURE = 0.95
# Differences under this share of the signals' own spread are rounding.
_RESOLUTION = 1e-4
_WORST_FIRST = ("still_exposed", "undecided", "no_longer_exposed", "never_exposed")


@dataclasses.dataclass(frozen=True)
class _Test:
    """Arrays have an entry for each person, and are about the mean signal of that person's rows.

    Attributes:
        gaps: To the references' mean, for the unlearned model and for the original.
        drift: For those two, the variance that they add to a reference's even on rows that nobody trained on.
        trained_gap, effect: The mean of the shadows with the person, less the references', and less the other shadows'.
        variance, trained_variance: Between models without the person, and between those with.
        usual: The references' own standard deviation, which other people's rows do not widen.
        references, pairs: How many references, and how many shadows on each side.
        level: The false-alarm rate.
    """

    gaps: np.ndarray
    drift: np.ndarray
    trained_gap: np.ndarray
    effect: np.ndarray
    variance: np.ndarray
    trained_variance: np.ndarray
    usual: np.ndarray
    references: int
    pairs: int
    level: float

    @classmethod
    def of(cls, signals: np.ndarray, drift: np.ndarray, shadows: Shadows, owners: np.ndarray, level: float) -> Self:
        def means(values: np.ndarray) -> np.ndarray:
            return np.stack([np.bincount(owners, each[: len(owners)]) for each in values]) / np.bincount(owners)

        own, scores, had = means(signals), means(shadows.trained), means(shadows.members) > 0
        references, pairs, centre = len(own[REFERENCES]), len(scores) // 2, own[REFERENCES].mean(axis=0)
        ins, outs = (scores.T[side.T].reshape(-1, pairs).T for side in (had, ~had))
        # Shadows have other pooled rows too, which can move their mean from a retrain's. So only their spread counts.
        squares = references * own[REFERENCES].var(axis=0) + pairs * outs.var(axis=0)
        gaps = ins.mean(axis=0) - centre, ins.mean(axis=0) - outs.mean(axis=0)
        variances = squares / (references + pairs - 2), ins.var(axis=0, ddof=1)
        usual = own[REFERENCES].std(axis=0, ddof=1)
        return cls(own[:2] - centre, drift[:, None], *gaps, *variances, usual, references, pairs, level)

    @property
    def _t(self) -> Any:
        return stats.t(self.references + self.pairs - 2)

    @property
    def _errors(self) -> np.ndarray:
        return np.sqrt(self.variance * (1 + 1 / self.references) + self.drift)

    @property
    def p_values(self) -> np.ndarray:
        """Two-sided, since a signal far under a retrain's gives a person away too."""
        return 2 * self._t.sf(np.abs(self.gaps) / self._errors)

    @property
    def catches_original(self) -> np.ndarray:
        return (self.p_values[ORIGINAL] <= self.level) & (self.gaps[ORIGINAL] > 0)

    @property
    def power(self) -> np.ndarray:
        """The chance that one more model with the person passes the threshold."""
        room = self.trained_gap - self._t.isf(self.level / 2) * self._errors[ORIGINAL]
        spread = np.sqrt(self.trained_variance * (1 + 1 / self.pairs))
        return stats.t.cdf(room / np.maximum(spread, _RESOLUTION * self._errors[ORIGINAL]), self.pairs - 1)

    @property
    def standings(self) -> np.ndarray:
        gap, sure = np.abs(self.gaps[UNLEARNED]), self._t.ppf(_SURE)
        # The lesser, so that an original which stands out by luck does not make half of its signal easy to rule out.
        signal = np.minimum(self.gaps[ORIGINAL], self.trained_gap)
        most = gap + sure * np.sqrt(self._errors[UNLEARNED] ** 2 + _MOST_LEFT**2 * self.trained_variance / self.pairs)
        effect = np.abs(self.effect) + sure * np.sqrt((self.variance + self.trained_variance) / self.pairs)
        conditions = {
            "still_exposed": (self.p_values[UNLEARNED] <= self.level) & (gap > _MARGIN * np.abs(signal)),
            "no_longer_exposed": self.catches_original & (most < _MOST_LEFT * signal),
            "never_exposed": ~self.catches_original
            & (effect <= _FAINT * np.minimum(self.usual, np.sqrt(self.variance))),
        }
        return np.select(list(conditions.values()), list(conditions), "undecided")

    def record(self, standings: np.ndarray, unit: Any, names: np.ndarray, sizes: np.ndarray, named: bool) -> People:
        power, p_values, caught, people = self.power, self.p_values[UNLEARNED], self.catches_original, []
        for at in range(len(names) if named else 0):
            left = float(self.gaps[UNLEARNED, at] / self.gaps[ORIGINAL, at]) if caught[at] else None
            figures = float(p_values[at]), float(power[at]), left
            people.append(Person(names[at : at + 1].item(), int(sizes[at]), standings[at].item(), *figures))
        people.sort(key=lambda each: (_WORST_FIRST.index(each.standing), each.p_value))
        counts = {name: int(np.sum(standings == name)) for name in get_args(Standing)}
        return People(unit=unit, **counts, false_alarm_rate=self.level, power=float(power.mean()), named=people)


class Tested(NamedTuple):
    """
    Attributes:
        rules: The check that fails if anyone is still exposed.
        standings: For each forget row, that of its person.
        advice: What would settle the people who are undecided.
    """

    people: People
    each_row: People
    rules: list[Check]
    standings: np.ndarray
    advice: str

    def clears(self, rows: np.ndarray) -> bool:
        """Whether none of these rows' people is in doubt, and the test did catch the original on one of them."""
        return set(self.standings[rows]) - {"never_exposed"} == {"no_longer_exposed"}

    def finding(self) -> str:
        people = self.people
        counts = {name.replace("_", " "): getattr(people, name) for name in _WORST_FIRST}
        told = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        return (
            f"Of the {'people' if people.unit == 'subject' else 'rows'}, each tested alone: {told}. The test has a "
            f"false-alarm rate of {100 * people.false_alarm_rate:.2g} % and a power of {100 * people.power:.0f} %."
        )


def tested(models: Sequence[Scores], roles: Roles, shadows: Shadows, settings: Settings) -> Tested:
    """It takes two references or more."""
    (signals, drift), rows = _aligned(models), np.arange(len(roles.ids))
    names, owners = (roles.ids, rows) if shadows.subjects is None else np.unique(shadows.subjects, return_inverse=True)
    sizes, alpha = np.bincount(owners), ALPHA_SHARE * settings.alpha
    # Where people have several rows, those get half of the rate, so that one kept row is not averaged away.
    further = sizes.max() > 1
    level = alpha / len(names) / (2 if further else 1)
    whole = _Test.of(signals, drift, shadows, owners, level)
    single = _Test.of(signals, drift, shadows, rows, alpha / 2 / len(rows) if further else level)

    def standings(times: int) -> tuple[np.ndarray, np.ndarray]:
        own, each = (
            dataclasses.replace(test, references=times * test.references, pairs=times * test.pairs).standings
            for test in (whole, single)
        )
        return np.where(np.bincount(owners, each == "still_exposed") > 0, "still_exposed", own), each

    own, each = standings(1)
    unit = "row" if shadows.subjects is None else "subject"
    people = whole.record(own, unit, names, sizes, settings.name_rows)
    # A person is also given away by any one of their rows.
    rate = level + (single.level * sizes.max() if further else 0)
    people = dataclasses.replace(people, false_alarm_rate=float(rate))
    each_row = single.record(each, "row", roles.ids, np.ones(len(rows)), settings.name_rows)

    advice = "More shadows are unlikely to settle it. Use an exact method, whose result is verified directly."
    for times in (8, 4, 2):
        if "undecided" in own and "undecided" not in (then := standings(times)[0]) and set(then) != {"never_exposed"}:
            counts = times * whole.references, 2 * times * whole.pairs
            advice = "About {} references and {} shadows would settle it, if the scores stay as they are.".format(
                *counts
            )
    above = np.bincount(owners, (each == "still_exposed") & (single.gaps[UNLEARNED] > 0)) > 0
    above |= (whole.standings == "still_exposed") & (whole.gaps[UNLEARNED] > 0)
    failure: Any = "leak" if above.any() else "over_forgotten" if people.still_exposed else None
    figure = Figure(people.still_exposed, int(whole.catches_original.sum()))
    rule = Check(
        "people",
        f"the number of {unit}s that are exposed when each is tested alone",
        "rows",
        figure,
        failure,
        subset="each person",
    )
    return Tested(people, each_row, [rule], own[owners], advice)


def _aligned(models: Sequence[Scores]) -> tuple[np.ndarray, np.ndarray]:
    """The forget rows' signals with each model put on the references' scale, and the `drift` of a `_Test`.

    Both come from the holdout rows. A model that is less confident of every row has hidden nobody, and one that differs
    from the references on every row has given nobody away.
    """
    forget, holdout = (stacked(models, group, "signal") for group in ("forget", "holdout"))
    centres, spreads = holdout.mean(axis=1, keepdims=True), holdout.std(axis=1, keepdims=True)
    if holdout.shape[1] >= FEWEST_ROWS and spreads.all():
        scales, centre = spreads[REFERENCES].mean() / spreads, centres[REFERENCES].mean()
        forget, holdout = ((each - centres) * scales + centre for each in (forget, holdout))
    references = holdout[REFERENCES]
    honest = references.var(axis=0, ddof=1).mean() * (1 + 1 / len(references))
    excess = np.mean((holdout[:2] - references.mean(axis=0)) ** 2, axis=1) - honest
    return forget, np.maximum(excess, (_RESOLUTION * (references.std() or 1.0)) ** 2)
