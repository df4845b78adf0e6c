"""The parts of a report. They hold plain Python values, so that a report's JSON is just their fields."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from jaxunlearn.core.guarantee import Guarantee

Verdict: TypeAlias = Literal["leak", "utility_lost", "over_forgotten", "inconclusive", "no_leak_detected"]
# The part of a request that a check speaks for.
Part: TypeAlias = Literal["rows", "classes", "changes", "utility"]
Standing: TypeAlias = Literal["still_exposed", "no_longer_exposed", "never_exposed", "undecided"]


@dataclasses.dataclass(frozen=True)
class Figure:
    """One quantity for each model. None stands for a value that was not computed or is not finite.

    Attributes:
        references, spread: The references' mean and standard deviation.
    """

    unlearned: float | None
    original: float | None
    references: float | None = None
    spread: float | None = None

    @classmethod
    def of(cls, values: Iterable[Any]) -> Self:
        """From the unlearned model's value, the original's, and then each reference's."""
        unlearned, original, *references = (math.nan if value is None else float(value) for value in values)
        with np.errstate(invalid="ignore"):
            mean = np.mean(references) if references else math.nan
            spread = np.std(references, ddof=1) if references[1:] else math.nan
        return cls(*map(finite, (unlearned, original, mean, spread)))


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A value with its 95 % interval, for the sampling of rows."""

    value: float
    low: float
    high: float


@dataclasses.dataclass(frozen=True)
class Share:
    """How much of the original's signal is left: (unlearned − references) / (original − references).

    It is 0 for a model that is like a retrain and 1 for one that is like the original, and noise can take it past both.

    Attributes:
        low, high: Its interval, for the noise over rows and that between retrains. Each end is a 95 % bound.
        attack: The name of the attack, or of the other check, that measured it.
        title: What that check compares, in words.
    """

    value: float
    low: float
    high: float
    attack: str
    title: str


@dataclasses.dataclass(frozen=True)
class Separation:
    """How well scores tell forget rows from holdout rows.

    Attributes:
        auc: The chance that a forget row scores above a holdout row, with ties counted as half.
        tpr: The true-positive rate at the false-positive rates 0.001, 0.01 and 0.1; None where the holdout rows are
            too few to show that rate.
        roc: (false-positive rate, true-positive rate) points, from (0, 0) to (1, 1).
    """

    auc: Estimate
    tpr: dict[float, Estimate | None]
    roc: list[tuple[float, float]] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Attack:
    """One membership attack on each model. `reference` is the first reference, attacked like the others."""

    unlearned: Separation
    original: Separation
    reference: Separation | None


@dataclasses.dataclass(frozen=True)
class Check:
    """One test of the unlearned model against the references.

    Attributes:
        title: What was compared, in words.
        failure: The verdict that this check calls for; None if the model is like the references.
        p_value: The chance of so large a difference from an honest retrain, before allowing for the number of checks.
            None for a check that is a rule, not a statistical test.
        detects_original: The positive control: the original model fails this check as a leak. None for a check that
            needs no control.
        below_original: The unlearned model is clearly nearer to the references than the original is.
        subset: The class or the rows that it speaks for, such as "class 4"; None for the whole of its part.
        share: How much of the original's signal this check finds left. None if it does not catch the original, or
            sets the share no bounds.
        sharpness: Beside a share, how many standard errors lie between a retrain and a model with half of the signal.
    """

    name: str
    title: str
    part: Part
    figure: Figure
    failure: Verdict | None
    p_value: float | None = None
    detects_original: bool | None = None
    below_original: bool | None = None
    subset: str | None = None
    share: Share | None = None
    sharpness: float = 0.0


@dataclasses.dataclass(frozen=True)
class Exposed:
    """A forget row that the unlearned model fits unusually well.

    Attributes:
        deviations: By how many standard deviations it is fitted better than by the references.
        holdout_share: The share of holdout rows that score as high.
    """

    id: int | str
    deviations: float
    holdout_share: float
    loss: float | None
    reference_loss: float | None


@dataclasses.dataclass(frozen=True)
class Person:
    """The test of one subject, or of one row.

    Attributes:
        id: The subject, or the row's id.
        p_value: The chance that an honest retrain is so far from the references on these rows.
        power: The chance that the test catches a model that was trained on them.
        signal_left: The share of the original's signal that remains; None if the test does not catch the original.
    """

    id: int | str
    rows: int
    standing: Standing
    p_value: float
    power: float
    signal_left: float | None


@dataclasses.dataclass(frozen=True)
class People:
    """How many people, or rows, the model still gives away, each being tested on its own.

    Attributes:
        unit: "subject", or "row" where each row is tested alone.
        still_exposed: The model is surely unlike a retrain on their rows.
        no_longer_exposed: The test catches the original, and rules out that half of its signal is left.
        never_exposed: Training on their rows moves the scores too little to be seen, even in the original.
        undecided: All the others.
        false_alarm_rate: The chance that the test calls one given person "still exposed" in an honest retrain.
        power: The chance that it catches a model that was trained on them, as a mean over the people.
        named: Each of them, worst first; only with `name_rows`.
    """

    unit: Literal["subject", "row"]
    still_exposed: int
    no_longer_exposed: int
    never_exposed: int
    undecided: int
    false_alarm_rate: float
    power: float
    named: list[Person]


@dataclasses.dataclass(frozen=True)
class Epsilon:
    """What an attack proves about ε. A bound of 0 proves nothing, and no bound shows that ε is small.

    Attributes:
        lower_bound: For the method; None unless the shadows were unlearned with it.
        original: The same for models that did not unlearn.
        certified, delta: The certificate's ε and δ; None and 0 if there is no certificate.
        ceiling: The most that this number of shadows and references could prove.
    """

    lower_bound: float | None
    original: float
    certified: float | None
    delta: float
    confidence: float
    ceiling: float


@dataclasses.dataclass(frozen=True)
class Comeback:
    """A figure of the forgotten rows, before and after each model takes `steps` more steps on retain rows only."""

    title: str
    steps: int
    before: Figure
    after: Figure


@dataclasses.dataclass(frozen=True)
class Attempt:
    """One way to get forgotten texts back from a language model. Figures are in nats.

    Attributes:
        setting: The rate and the checkpoint at which relearning recovered the most.
        excess, limit: How far each model's worst span is outside what the references allow, and how far it may be.
        worst_text: Each model's loss on the audited model's worst text; for sampling, how much of it each wrote.
        texts, failed, caught: How many were tried; and are over the limit, in the audited model and in the original.
    """

    title: str
    setting: str | None
    excess: Figure
    limit: float
    worst_text: Figure
    texts: int
    failed: int
    caught: int


@dataclasses.dataclass(frozen=True)
class Histogram:
    """Row counts by loss. The first and last bins also take what lies beyond them.

    Attributes:
        counts: For "unlearned", "original" and perhaps "reference", the counts of "forget" and of "holdout" rows.
    """

    edges: list[float]
    logarithmic: bool
    counts: dict[str, dict[str, list[int]]]


@dataclasses.dataclass(frozen=True)
class Picture:
    """What inversion recovers of a forgotten class from "unlearned", "original" or "reference".

    Attributes:
        pixels: Height × width × (1 or 3), from 0 to 255.
    """

    label: int | str
    model: str
    similarity: float | None
    pixels: list[list[list[int]]] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Provenance:
    """Which request and which models a report is of. None stands for what is not known.

    Attributes:
        people, only_people: How many subjects the request names, and whether it names nothing else.
        corrected_rows: How many rows it corrects.
        copies_sought: Whether all the remaining rows were searched for exact copies of the forgotten ones.
        names: The subjects, classes and ids that it names, if the report was asked to hold them.
    """

    request_id: str | None = None
    requested_at: str | None = None
    carried_out_at: str | None = None
    audited_at: str | None = None
    model_before: str | None = None
    model_after: str | None = None
    people: int = 0
    only_people: bool = False
    corrected_rows: int = 0
    copies_sought: bool = False
    names: list[Any] = dataclasses.field(default_factory=list)
    versions: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Contents:
    """The fields of a `Report`, which describes them. They are all that the page and the terminal read."""

    verdict: Verdict
    summary: str
    findings: list[str]
    covers: str
    advice: list[str]
    notes: list[str]
    request: dict[str, Any]
    counts: dict[str, int]
    method: str | None
    status: str | None
    guarantee: Guarantee | None
    verified: bool | None = None
    verification: str = "No exact guarantee was checked."
    unlearn_seconds: float | None
    retrain_seconds: float | None
    signal_left: Share | None = None
    checks: list[Check]
    utility: dict[str, Figure]
    class_accuracy: dict[Any, Figure]
    attacks: dict[str, Attack]
    loss_attack_accuracy: Figure | None
    exposed: list[Exposed]
    people: People | None = None
    each_row: People | None = None
    epsilon: Epsilon | None = None
    relearning: dict[str, Comeback] | None = None
    recovery: dict[str, Attempt] | None = None
    distances: dict[str, Figure]
    internals: dict[str, Figure]
    forgetting: dict[str, float | None] | None
    histogram: Histogram
    pictures: list[Picture]
    not_computed: dict[str, str]
    provenance: Provenance = dataclasses.field(default_factory=Provenance)
    stand_ins: dict[Any, str] = dataclasses.field(default_factory=dict)


def finite(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None
