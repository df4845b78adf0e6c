from .dense import dense_hessian as dense_hessian, influence_step as influence_step, inverse_hessian as inverse_hessian
from .products import gauss_newton_product as gauss_newton_product, hvp as hvp
from .solution import Solution as Solution
from .solvers import cg as cg, lissa as lissa
