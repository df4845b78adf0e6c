"""Logistic, ridge and squared-hinge models, and ways to unlearn from them. All of it computes in float64."""

from jaxunlearn.linear.certify import Certify
from jaxunlearn.linear.finetune import Finetune
from jaxunlearn.linear.first_order import FirstOrder
from jaxunlearn.linear.fitting import fit, gradient_residual, refresh
from jaxunlearn.linear.model import LinearModel
from jaxunlearn.linear.newton import Newton
from jaxunlearn.linear.scikit import from_sklearn
from jaxunlearn.linear.second_order import SecondOrder

__all__ = [
    "Certify",
    "Finetune",
    "FirstOrder",
    "LinearModel",
    "Newton",
    "SecondOrder",
    "fit",
    "from_sklearn",
    "gradient_residual",
    "refresh",
]
