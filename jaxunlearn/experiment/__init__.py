"""Unlearning beside retraining: `ju.benchmark`, and the runs that a config describes."""
