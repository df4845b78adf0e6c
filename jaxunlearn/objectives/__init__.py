"""Published unlearning losses as pure functions of arrays, for your own loop under `jit`, `grad` and `vmap`."""

from jaxunlearn.objectives.language import grad_diff, npo, rmu, simnpo
from jaxunlearn.objectives.networks import distillation, gradient_ascent, neg_grad_plus, random_labels, scrub

__all__ = [
    "distillation",
    "grad_diff",
    "gradient_ascent",
    "neg_grad_plus",
    "npo",
    "random_labels",
    "rmu",
    "scrub",
    "simnpo",
]
