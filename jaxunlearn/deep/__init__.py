"""Unlearning for neural networks."""

__all__: list[str] = []
