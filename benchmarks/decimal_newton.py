"""The optimum of a small linear model in 100-digit decimal arithmetic. It shares no code with the library."""

import decimal
from decimal import Decimal
from typing import Any

import numpy as np

DIGITS = decimal.Context(prec=100, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX, traps=[decimal.InvalidOperation])
_ZERO, _ONE = Decimal(0), Decimal(1)


def exactly(values: Any) -> Any:
    return np.frompyfunc(Decimal, 1, 1)(np.asarray(values, np.float64))


class Objective:
    """Σ weight · loss + ½ Σ penalty · θ², for θ with a row for each output. Use it within the `DIGITS` context.

    Args:
        x: With a column of ones if there is an intercept.
        weights: One for each row, or for each row and output.
    """

    def __init__(self, loss: str, x: np.ndarray, y: np.ndarray, weights: np.ndarray, penalty: np.ndarray) -> None:
        self.x, self.weights, self.penalty = exactly(x), exactly(weights.reshape(len(x), -1)), exactly(penalty)
        if loss in ("squared", "poisson", "gamma"):
            self.targets = exactly(y.reshape(len(y), -1))
        else:
            labels = np.unique(y)
            self.targets = exactly(y[:, None] == (labels[1:] if len(labels) == 2 else labels))
        self.loss = "softmax" if loss == "logistic" and self.targets.shape[1] > 1 else loss

    def gradient(self, theta: np.ndarray) -> np.ndarray:
        return (self.weights * self._derivatives(theta)[0]).T @ self.x + self.penalty * theta

    def optimum(self, start: np.ndarray) -> np.ndarray:
        """The objective is strictly convex, so the start decides only how soon the gradient vanishes."""
        theta = exactly(start)
        if self.loss == "softmax":
            theta = theta - theta.sum(axis=0) / len(theta)
        for _ in range(2000):
            gradient = self.gradient(theta)
            if abs(gradient).max() < Decimal("1e-60"):
                return theta
            step = -_solved(self._hessian(theta), gradient.ravel()).reshape(theta.shape)
            theta = theta + self._length(theta, step, (gradient * step).sum()) * step
        raise ArithmeticError("The decimal solve did not converge.")

    def _derivatives(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z, signs = self.x @ theta.T, 2 * self.targets - 1
        if self.loss in ("squared", "squared_signs"):
            return z - (self.targets if self.loss == "squared" else signs), np.full(z.shape, _ONE)
        if self.loss == "poisson":
            return np.exp(z) - self.targets, np.exp(z)
        if self.loss == "gamma":
            return 1 - self.targets * np.exp(-z), self.targets * np.exp(-z)
        if self.loss == "squared_hinge":
            slack = np.maximum(1 - signs * z, exactly(0))
            return -2 * signs * slack, exactly(2 * (slack > 0))
        if self.loss == "logistic":
            wrong = 1 / (1 + np.exp(signs * z))
            return -signs * wrong, wrong * (1 - wrong)
        odds = np.exp(z - z.max(axis=1, keepdims=True))
        probabilities = odds / odds.sum(axis=1, keepdims=True)
        return probabilities - self.targets, probabilities

    def _hessian(self, theta: np.ndarray) -> np.ndarray:
        curvature, (outputs, width) = self._derivatives(theta)[1], theta.shape
        hessian = np.full((outputs, width, outputs, width), _ZERO)
        for a in range(outputs):
            for b in range(a + 1) if self.loss == "softmax" else [a]:
                own = curvature[:, a] * (int(a == b) - curvature[:, b] if self.loss == "softmax" else 1)
                block = self.x.T @ ((self.weights[:, a % self.weights.shape[1]] * own)[:, None] * self.x)
                # The softmax ignores a common shift, which this keeps at zero.
                block += np.diag(np.full(width, int(self.loss == "softmax")))
                hessian[a, :, b] = hessian[b, :, a] = block
            hessian[a, :, a] += np.diag(self.penalty + Decimal("1e-70"))
        return hessian.reshape(theta.size, theta.size)

    def _length(self, theta: np.ndarray, step: np.ndarray, first: Decimal) -> Decimal:
        low, length, high = _ZERO, _ONE, None
        for _ in range(400):
            slope = (self.gradient(theta + length * step) * step).sum()
            if abs(slope) <= -first / 10:
                break
            low, high = (length, high) if slope < 0 else (low, length)
            length = 2 * low if high is None else (low + high) / 2 if low else high / 100
        return length


def _solved(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Gauss-Jordan elimination, which needs no pivoting on a positive definite matrix."""
    rows = np.column_stack([matrix, vector])
    for at in range(len(rows)):
        pivot = rows[at] / rows[at, at]
        rows = rows - np.outer(rows[:, at], pivot)
        rows[at] = pivot
    return rows[:, -1]
