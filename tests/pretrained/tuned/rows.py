"""A few texts with string labels, and what the tests do to a classifier's weights."""

import jax
import numpy as np

import jaxunlearn as ju

CLASSES = ["lost", "good", "bad"]  # not in sorted order


def texts(count=48, seed=0):
    """The first word gives the class away. A text has at most 16 tokens, but every eighth has 20."""
    rng = np.random.default_rng(seed)
    labels = [CLASSES[at % 3] for at in range(count)]
    tails = [
        rng.choice(["the", "my", "card", "is", "film"], rng.integers(4, 9) if at % 8 else 17) for at in range(count)
    ]
    rows = [" ".join([label, *tail]) for label, tail in zip(labels, tails, strict=True)]
    return ju.Dataset(rows, labels, ids=np.arange(count) + 1000 * (seed + 1))


def shaken(model):
    """An adapter and a bias start at zero, which would hide a mistake."""
    rng = np.random.default_rng(1)
    return model.replace(params=jax.tree.map(lambda a: a + rng.normal(0, 0.2, a.shape).astype(a.dtype), model.params))
