"""What a model promises about the rows that it has forgotten."""

import dataclasses
from typing import Literal

from jaxunlearn.core.errors import InputError, require_choice, require_number

_STRONGEST_FIRST = ("exact", "certified", "empirical")
# No two vectors are further apart than this, relative to the longer. So this tolerance promises no distance.
_ANY_DISTANCE = 2.0


@dataclasses.dataclass(frozen=True)
class Guarantee:
    """How the model relates to one retrained without the forgotten rows.

    It does not cover pretrained weights, outside preprocessing, or someone who holds an earlier model.

    Attributes:
        kind: "exact": the weights are the retrained ones. "certified": they are (ε, δ)-indistinguishable from
            retrained ones. "empirical": nothing is proved, so audit the result.
        tolerance: For "exact", the relative distance allowed between the weights; 0 is bitwise. It is 2, which
            bounds nothing, if parts were trained with different versions or devices: no one retrain repeats them.
        epsilon, delta: For "certified", the level of the certificate.
        budget_left: For "certified", the gradient residual that later requests may still add.
        rests_on: "trainer" if it holds only provided that your own training function, or the weights that your recipe
            starts from, brought in nothing of the forgotten rows. Otherwise None.
    """

    kind: Literal["exact", "certified", "empirical"]
    _: dataclasses.KW_ONLY
    tolerance: float | None = None
    epsilon: float | None = None
    delta: float | None = None
    budget_left: float | None = None
    rests_on: Literal["trainer"] | None = None

    def __post_init__(self) -> None:
        require_choice("kind", self.kind, _STRONGEST_FIRST)
        require_choice("rests_on", self.rests_on, (None, "trainer"))
        needed = {"exact": ("tolerance",), "certified": ("epsilon", "delta", "budget_left")}.get(self.kind, ())
        for name in ("tolerance", "epsilon", "delta", "budget_left"):
            if name in needed:
                require_number(name, getattr(self, name), zero=True)
                object.__setattr__(self, name, float(getattr(self, name)))
            elif getattr(self, name) is not None:
                raise InputError(f"A guarantee of kind {self.kind!r} has no {name}.")

    def __str__(self) -> str:
        terms = []
        if self.kind == "certified":
            terms = [f"epsilon {self.epsilon:g}, delta {self.delta:g}, budget left {self.budget_left:.3g}"]
        elif self.tolerance:
            terms = ["a retrain may round differently" if self.tolerance >= _ANY_DISTANCE else f"to {self.tolerance:g}"]
        if self.rests_on:
            terms.append("if neither your trainer nor its starting weights bring in the forgotten rows")
        return self.kind if self.kind == "empirical" else f"{self.kind} ({', '.join(terms) or 'bitwise'})"


BITWISE = Guarantee("exact", tolerance=0.0)
OTHER_ROUNDING = Guarantee("exact", tolerance=_ANY_DISTANCE)
EMPIRICAL = Guarantee("empirical")


def weakest(earlier: Guarantee | None, latest: Guarantee) -> Guarantee:
    """The guarantee that covers both requests. A certificate's budget is a running one, so the latest stands."""
    if earlier is None:
        return latest
    weaker = max(latest, earlier, key=lambda each: (_STRONGEST_FIRST.index(each.kind), each.tolerance or 0.0))
    if weaker.kind == "empirical":
        return weaker
    both = ("epsilon", "delta") if earlier.kind == latest.kind == "certified" else ()
    levels = {name: max(getattr(earlier, name), getattr(latest, name)) for name in both}
    return dataclasses.replace(weaker, rests_on=earlier.rests_on or latest.rests_on, **levels)
