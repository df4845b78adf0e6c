"""Shards of texts on two devices. JAX fixes their number at its start, so this is a program."""

import sys

import jax
import numpy as np

import jaxunlearn as ju
from jaxunlearn.core.data.hashing import hash_weights
from tests.pretrained.tuned.test_classifier import DATA, recipe_of

if __name__ == "__main__":
    recipe, mesh = recipe_of(sys.argv[1]), jax.make_mesh((2,), ("a",))
    one, two = (ju.sisa.fit(recipe, DATA, shards=2, mesh=each) for each in (None, mesh))
    assert hash_weights(one) == hash_weights(two)
    assert np.mean(two.predict(DATA) == DATA.y) > 0.8
