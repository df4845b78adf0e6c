"""Sharding any scikit-learn estimator: one clone of it is fitted on each shard."""
