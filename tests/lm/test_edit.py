"""The losses of an edit on a shortlist of the vocabulary, against plain formulas on all of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.unlearning.edit import goal
from jaxunlearn.lm.unlearning.edit.shortlist import Head, Shortlist
from jaxunlearn.lm.unlearning.spans.passage import Passage

RNG = np.random.default_rng(0)
ROWS, FEATURES, BEFORE = (RNG.normal(size=(count, 6)).astype(np.float32) for count in (9, 4, 4))
# The whole vocabulary, in which each row stands as often as its offset says.
COPIES = np.array([1, 1, 1, 1, 2, 3, 1, 4, 2])
HEAD, TABLE = Head(ROWS, np.log(COPIES).astype(np.float32), 5.0), np.repeat(ROWS, COPIES, axis=0)
WEIGHTS = np.array([0.1, 0.2, 0.3, 0.4], np.float32)


def logits(features):
    return 5 * jnp.tanh(features @ TABLE.T / 5)


def divergence(teacher, student, without):
    others = np.arange(len(TABLE)) != without
    log_q, log_p = jax.nn.log_softmax(teacher[others]), jax.nn.log_softmax(student[others])
    return jnp.exp(log_q) @ (log_q - log_p)


def assert_same(found, plain):
    for own, expected in zip(found, jax.value_and_grad(plain)(FEATURES), strict=True):
        np.testing.assert_allclose(own, expected, rtol=1e-4, atol=1e-5)


def test_the_goal_is_the_error_in_the_log_odds_and_the_divergence_among_the_other_tokens():
    tokens, odds, sharpness = np.array([0, 1, 3, 2]), np.float32([-5, -1, -8, 2]), np.float32([1, 0.5, 0.7, 1])

    def plain(features):
        found, taught = logits(features), logits(BEFORE) * sharpness[:, None]
        chance = jax.nn.softmax(found)[np.arange(4), tokens]
        others = jnp.stack([divergence(*each) for each in zip(taught, found, tokens, strict=True)])
        return WEIGHTS @ (goal._ODDS * (jnp.log(chance / (1 - chance)) - odds) ** 2 + goal._OTHERS * others)

    assert_same(goal.Goal(HEAD, HEAD, BEFORE, tokens, odds, sharpness)(FEATURES, None, np.arange(4), WEIGHTS), plain)


def test_a_held_token_keeps_all_its_chances_but_a_freed_one():
    labels = np.array([-1, 2, -1, 0])

    def plain(features):
        return WEIGHTS @ jnp.stack(list(map(divergence, logits(BEFORE), logits(features), labels)))

    assert_same(goal.Hold(HEAD)(FEATURES, BEFORE, labels, WEIGHTS), plain)


def test_a_costly_token_is_freed_after_the_same_words_unless_the_held_text_has_it():
    lesson = Passage(Text.after(np.array([1, 2, 3, 40, 50]), 3), np.array([9.0, 2.0]), np.zeros(2))
    held = [Text.after(np.array(each), 1) for each in ([7, 2, 3, 41], [2, 3, 40, 51])]
    found = goal.freed(held, [lesson], Shortlist(np.array([2, 3, 40, 41, 50, 51]), np.zeros(6)))
    assert [each.tolist() for each in found] == [[-1, -1, 2], [-1, -1, -1]]


def test_a_shortlist_holds_the_likely_tokens_and_gives_sums_without_bias():
    rng, mass = np.random.default_rng(0), 1 / np.arange(1.0, 2001)
    mass[-1], values = np.inf, rng.random(2000) / np.arange(1, 2001) ** 0.8
    samples = [Shortlist.sampled(mass, 200, rng) for _ in range(400)]
    assert all(len(each.tokens) == 200 and {*range(10), 1999} <= {*each.tokens} for each in samples)
    assert all(each.offsets[-1] == 0 for each in samples)
    sums = [values[each.tokens] @ np.exp(each.offsets) for each in samples]
    assert np.mean(sums) == pytest.approx(values.sum(), rel=0.01)
