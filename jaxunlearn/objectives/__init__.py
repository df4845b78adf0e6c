"""Published unlearning losses as pure functions of arrays, for your own loop under `jit`, `grad` and `vmap`."""

from jaxunlearn.objectives.networks import distillation, gradient_ascent, neg_grad_plus, random_labels, scrub

__all__ = ["distillation", "gradient_ascent", "neg_grad_plus", "random_labels", "scrub"]
