"""The losses of an edit on a shortlist of the vocabulary, against plain formulas on all of it."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.unlearning.edit import goal
from jaxunlearn.lm.unlearning.edit.rounds import Rounds
from jaxunlearn.lm.unlearning.edit.shortlist import Head, Shortlist
from jaxunlearn.lm.unlearning.spans.drawing import Drawn
from jaxunlearn.lm.unlearning.spans.passage import Passage
from jaxunlearn.lm.unlearning.spans.watch import Finding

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


def test_a_token_is_freed_after_the_same_words_but_not_where_it_is_another_texts_own():
    lesson = Passage(Text.after(np.array([1, 2, 3, 40, 50]), 3), np.array([9.0, 2.0]), np.zeros(2))
    held = [Text.after(np.array(each), 1) for each in ([7, 2, 3, 41], [7, 2, 3, 40, 51], [9, 1, 2, 3, 40])]
    found = goal.freed(held, [lesson], Shortlist(np.array([2, 3, 40, 41, 50, 51]), np.zeros(6)))
    assert [each.tolist() for each in found] == [[-1, -1, 2], [-1] * 4, [-1, -1, -1, 2]]


def test_a_shortlist_holds_the_likely_tokens_and_gives_sums_without_bias():
    rng, mass = np.random.default_rng(0), 1 / np.arange(1.0, 2001)
    mass[-1], values = np.inf, rng.random(2000) / np.arange(1, 2001) ** 0.8
    samples = [Shortlist.sampled(mass, 200, rng) for _ in range(400)]
    assert all(len(each.tokens) == 200 and {*range(10), 1999} <= {*each.tokens} for each in samples)
    assert all(each.offsets[-1] == 0 for each in samples)
    sums = [values[each.tokens] @ np.exp(each.offsets) for each in samples]
    assert np.mean(sums) == pytest.approx(values.sum(), rel=0.01)


def test_a_token_that_has_its_loss_and_ranks_too_high_is_sent_further_but_never_too_far():
    passage = Passage(Text.after(np.arange(4), 1), np.full(3, 7.0), np.full(3, 3.5))
    scores = SimpleNamespace(log_likelihood=np.array([-6.5, -7.0, -1.0]), rank=np.array([2, 400, 1]))
    rounds = Rounds(SimpleNamespace(passages=[passage], reference=True, size=8), None, False, None)
    finding, found = Finding(scores, passage.lead(scores), False, [], Drawn([], [])), []
    for _ in range(3):
        rounds._learn_from(0, finding)
        found.append(rounds._goals[0].copy())
    assert found[0][0] > 9.5
    np.testing.assert_allclose(found[-1], [1.6 * 7, 7, 7])
    assert (rounds._stuck, [each.text.places.tolist() for each in rounds._failures]) == ({1, 3}, [[1, 3]] * 3)
