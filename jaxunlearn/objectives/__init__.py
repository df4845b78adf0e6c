"""Published unlearning losses as pure functions of arrays, for your own loop under `jit`, `grad` and `vmap`."""

from jaxunlearn.objectives.language import dpo, grad_diff, npo, rmu, simnpo
from jaxunlearn.objectives.networks import distillation, gradient_ascent, neg_grad_plus, random_labels, scrub
from jaxunlearn.objectives.tokens import ceu, jensen_shannon, jensun, pdu, satimp, undial, wga

__all__ = [
    "ceu",
    "distillation",
    "dpo",
    "grad_diff",
    "gradient_ascent",
    "jensen_shannon",
    "jensun",
    "neg_grad_plus",
    "npo",
    "pdu",
    "random_labels",
    "rmu",
    "satimp",
    "scrub",
    "simnpo",
    "undial",
    "wga",
]
