"""Unlearning for neural networks. With no arguments a method finds its own strength."""

from jaxunlearn.deep.dampening import Dampening
from jaxunlearn.deep.finetune import Finetune
from jaxunlearn.deep.first_order import FirstOrder
from jaxunlearn.deep.fisher_noise import FisherNoise
from jaxunlearn.deep.gradient_ascent import GradientAscent
from jaxunlearn.deep.neg_grad_plus import NegGradPlus
from jaxunlearn.deep.perturb_repair import PerturbRepair
from jaxunlearn.deep.salun import SalUn
from jaxunlearn.deep.scrub import Scrub
from jaxunlearn.deep.second_order import SecondOrder
from jaxunlearn.deep.svd_projection import SvdProjection

__all__ = [
    "Dampening",
    "Finetune",
    "FirstOrder",
    "FisherNoise",
    "GradientAscent",
    "NegGradPlus",
    "PerturbRepair",
    "SalUn",
    "Scrub",
    "SecondOrder",
    "SvdProjection",
]
