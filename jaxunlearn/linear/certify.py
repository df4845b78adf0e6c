"""Certified removal by objective perturbation (Guo et al., 2020; Warnecke et al., 2023).

Training adds b · θ to the objective, with b ~ N(0, σ²I). Weights that leave a gradient residual r are the exact optimum
for the noise b − r, so while ‖r‖ ≤ budget the Gaussian mechanism hides the difference from a retrain.

b is discarded after training: with it and the remaining rows anyone could compute r, which points at a forgotten row.
Each request instead takes the noise for which the current weights are optimal, b̂ = −∇L(θ), and pays for its own
residual under b̂. Those residuals add up to the one under b, so the sum of their norms bounds it.
"""

import dataclasses
import math

import numpy as np
from scipy.special import log_ndtr, ndtr

from jaxunlearn.core.errors import BudgetError, InputError, require_count, require_number
from jaxunlearn.core.guarantee import Guarantee


@dataclasses.dataclass(frozen=True)
class Certify:
    """Settings for a model whose removals are (ε, δ)-certified.

    Attributes:
        budget: The total gradient residual that requests may leave. More budget means more noise.
        seed: For tests only: whoever knows it knows the noise. By default the operating system supplies one.
    """

    epsilon: float
    delta: float
    _: dataclasses.KW_ONLY
    budget: float
    seed: int | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        require_number("epsilon", self.epsilon)
        require_number("delta", self.delta, below=1)
        require_number("budget", self.budget)
        if _least_delta(self.epsilon, self.sigma / self.budget) > self.delta:
            raise InputError(
                f"At epsilon {self.epsilon:g} this noise scale does not give delta {self.delta:g}: its formula is "
                "meant for small epsilon. Choose a smaller one."
            )
        if self.seed is not None:
            require_count("seed", self.seed, least=0)

    @property
    def sigma(self) -> float:
        """The noise's standard deviation: √(2 ln(1.5/δ)) · budget / ε."""
        return math.sqrt(2 * math.log(1.5 / self.delta)) * self.budget / self.epsilon


def _least_delta(epsilon: float, sigma: float) -> float:
    """The exact δ of the Gaussian mechanism at sensitivity 1."""
    shift = 1 / (2 * sigma)
    return ndtr(shift - epsilon * sigma) - math.exp(epsilon + log_ndtr(-shift - epsilon * sigma))


def draw_noise(certify: Certify, shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(certify.seed).normal(scale=certify.sigma, size=shape)


def spend(certificate: Guarantee, residual: float) -> Guarantee:
    assert certificate.budget_left is not None
    if not residual <= certificate.budget_left:
        raise BudgetError(
            f"This would leave a gradient residual of {residual:.3g}, but only {certificate.budget_left:.3g} of the "
            "certified budget is left. Nothing was changed. Use ju.linear.Newton(), which spends almost none, or refit "
            "with fresh noise: ju.linear.fit(request.resolve(data).after, ..., certify=ju.linear.Certify(...))."
        )
    return dataclasses.replace(certificate, budget_left=certificate.budget_left - residual)
