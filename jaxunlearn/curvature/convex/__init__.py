"""Convex objectives of linear models, minimised to rounding error in float64."""
