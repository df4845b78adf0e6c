"""What a model promises about the rows that it has forgotten."""

import dataclasses
from typing import Literal

from jaxunlearn.core.errors import InputError, require_choice, require_number

_STRONGEST_FIRST = ("exact", "certified", "empirical")


@dataclasses.dataclass(frozen=True)
class Guarantee:
    """How the model relates to one retrained without the forgotten rows.

    It does not cover pretrained weights, outside preprocessing, or someone who holds an earlier model.

    Attributes:
        kind: "exact": the weights are the retrained ones. "certified": they are (ε, δ)-indistinguishable from
            retrained ones. "empirical": nothing is proved, so audit the result.
        tolerance: For "exact", the relative distance allowed between the weights; 0 is bitwise.
        epsilon, delta: For "certified", the level of the certificate.
        budget_left: For "certified", the gradient residual that later requests may still add.
    """

    kind: Literal["exact", "certified", "empirical"]
    _: dataclasses.KW_ONLY
    tolerance: float | None = None
    epsilon: float | None = None
    delta: float | None = None
    budget_left: float | None = None

    def __post_init__(self) -> None:
        require_choice("kind", self.kind, _STRONGEST_FIRST)
        needed = {"exact": ("tolerance",), "certified": ("epsilon", "delta", "budget_left")}.get(self.kind, ())
        for name in ("tolerance", "epsilon", "delta", "budget_left"):
            if name in needed:
                require_number(name, getattr(self, name), zero=True)
                object.__setattr__(self, name, float(getattr(self, name)))
            elif getattr(self, name) is not None:
                raise InputError(f"A guarantee of kind {self.kind!r} has no {name}.")

    def __str__(self) -> str:
        if self.kind == "exact":
            return f"exact (to {self.tolerance:g})" if self.tolerance else "exact (bitwise)"
        if self.kind == "certified":
            return f"certified (epsilon {self.epsilon:g}, delta {self.delta:g}, budget left {self.budget_left:.3g})"
        return self.kind


BITWISE = Guarantee("exact", tolerance=0.0)
EMPIRICAL = Guarantee("empirical")


def weakest(earlier: Guarantee | None, latest: Guarantee) -> Guarantee:
    """The guarantee that covers both requests. A certificate's budget is a running one, so the latest stands."""
    if earlier is None:
        return latest
    if earlier.kind == latest.kind == "certified":
        levels = {name: max(getattr(earlier, name), getattr(latest, name)) for name in ("epsilon", "delta")}
        return dataclasses.replace(latest, **levels)
    return max(latest, earlier, key=lambda each: (_STRONGEST_FIRST.index(each.kind), each.tolerance or 0.0))
