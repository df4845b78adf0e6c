"""Exposure (Carlini et al., 2019): how far a planted secret stands out among the secrets that it could have been."""

import dataclasses
import math
from typing import Any, Literal

import numpy as np
from scipy import special, stats

from jaxunlearn.core.errors import InputError, checked_losses, require_choice, require_count

# A skew-normal has three parameters, and a handful of values says nothing of its tail.
_FEWEST_FITTED = 10
_FAR_TAIL = 1e-6


@dataclasses.dataclass(frozen=True)
class Exposure:
    """What `exposure` returns.

    Attributes:
        bits: The guessing that the model saves an attacker. An unseen secret has a median of 1, not 0.
        ceiling: The most that a true exposure can be: log2 of the number of candidates, or of the sample's size.
    """

    bits: float
    ceiling: float

    @property
    def above_ceiling(self) -> bool:
        """An extrapolation went beyond any possible rank. Read it as "ranked first", and not as a number of bits."""
        return self.bits > self.ceiling

    def __float__(self) -> float:
        return self.bits


def exposure(
    log_perplexity: Any,
    others: Any,
    *,
    method: Literal["exact", "sampled", "extrapolated"] = "sampled",
    candidates: int | None = None,
) -> Exposure:
    """The exposure of a canary, from log-perplexities under any model of text.

    A log-perplexity is −Σ log2 p(symbol | the prefix and the candidate's own earlier symbols), over the candidate.
    The rank is 1 plus the number of others whose log-perplexity is no higher than the canary's. Ties count, so that
    a model that finds every candidate equally likely exposes nothing.

    Args:
        log_perplexity: The canary's, in bits.
        others: Those of other candidates in the canary's own format.
        method: "exact" takes all n other candidates: log2(n + 1) − log2 rank. "sampled" takes n drawn uniformly:
            log2 n − log2 rank. "extrapolated" fits a skew-normal to such a sample, to see past log2 n: −log2 CDF.
        candidates: How many secrets the format allows, the canary included. "extrapolated" needs it.
    """
    require_choice("method", method, ("exact", "sampled", "extrapolated"))
    own, rest = float(_bits("log_perplexity", log_perplexity, axes=0)), _bits("others", others, axes=1)
    if candidates is not None:
        require_count("candidates", candidates, least=2)
    if method == "extrapolated":
        if candidates is None:
            raise InputError("An extrapolation has no bound of its own. Pass candidates=, as 10**9 for nine digits.")
        return Exposure(abs(_fitted_log_cdf(own, rest)) / math.log(2), math.log2(candidates))
    if method == "exact" and candidates not in (None, len(rest) + 1):
        raise InputError(
            f"An exact exposure among {candidates:,} candidates needs every one but the canary, but others holds "
            f"{len(rest):,}. For a sample, use method='sampled'."
        )
    ceiling = math.log2(len(rest) + (method == "exact"))
    return Exposure(ceiling - math.log2(1 + np.count_nonzero(rest <= own)), ceiling)


def _bits(name: str, values: Any, *, axes: int) -> np.ndarray:
    wanted = "a list of at least one number" if axes else "one number"
    return checked_losses(
        name, values, wanted, axes, shape="Sum over each candidate's symbols.", sign="Pass −Σ log2 p."
    )


def _fitted_log_cdf(value: float, sample: np.ndarray) -> float:
    if len(distinct := np.unique(sample)) < _FEWEST_FITTED or np.isinf(distinct[-1]):
        raise InputError(
            f"A skew-normal needs at least {_FEWEST_FITTED} distinct values, all finite, but others holds "
            f"{len(distinct):,}, up to {distinct[-1]:g}. Draw more, or use method='sampled'."
        )
    # The optimiser's tolerances are absolute, so it gets numbers of unit size.
    mean, spread = sample.mean(), sample.std()
    skew, location, scale = stats.skewnorm.fit((sample - mean) / spread)
    z = ((value - mean) / spread - location) / scale
    if (cdf := stats.skewnorm.cdf(z, skew)) > _FAR_TAIL or z >= 0:
        return math.log(cdf)
    # SciPy's logcdf is the log of its CDF, which underflows just where a memorised secret lies. There the density
    # falls almost exponentially, which suits Gauss-Laguerre quadrature on the scale of its logarithm's slope.
    slope = -z + skew * math.sqrt(2 / math.pi) / special.erfcx(-skew * z / math.sqrt(2))
    nodes, weights = special.roots_laguerre(32)
    return float(special.logsumexp(stats.skewnorm.logpdf(z - nodes / slope, skew) + nodes, b=weights / slope))
