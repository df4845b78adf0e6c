"""Whole scikit-learn pipelines that end in a linear model."""
