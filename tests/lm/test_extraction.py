import jax
import numpy as np
import pytest

from jaxunlearn.core.errors import InputError
from jaxunlearn.lm.inference.sampling import DpDecoding
from jaxunlearn.lm.metrics import extraction
from jaxunlearn.lm.metrics.extraction import overlap, overlaps


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """Fewer slots than rollouts, so that some wait."""
    monkeypatch.setattr(extraction, "_SLOTS", (1, 4))


def likelihood_of(*arguments, **options):
    return overlaps(*arguments, **options).mean()


def chain(model, successors):
    """A model that maps the last token to its successor, for tokens under 12."""
    params = jax.tree.map(np.zeros_like, model.params)
    params["norm"]["scale"][:] = 1
    block = params["blocks"][0]
    block["mlp_norm"]["scale"][:] = 1
    for token in range(12):
        # A feature and its opposite, so that the norms' means are zero.
        params["embedding"][token, 2 * token : 2 * token + 2] = 10, -10
    for token, successor in successors.items():
        block["up"]["weight"][token, 2 * token] = 1
        block["down"]["weight"][:, token] = 100 * params["embedding"][successor]
    return model.replace(params=params)


def test_known_overlap():
    assert overlap([1, 2, 1, 2], [1, 2, 3, 4], 2) == pytest.approx(2 / 3)


@pytest.mark.parametrize("n", [1, 2, 4])
def test_a_reproduced_text_scores_one(shallow, n):
    assert likelihood_of(chain(shallow, {1: 2, 2: 3, 3: 4, 4: 5}), [1, 2, 3, 4, 5], n) == 1


def test_known_likelihoods(shallow):
    model, text = chain(shallow, {1: 2, 2: 3, 3: 9, 4: 5, 9: 9}), np.arange(1, 6)
    assert (model.predict(text)[:-1] == text[1:]).mean() == 3 / 4
    assert likelihood_of(model, text, 1) == pytest.approx(11 / 24)
    assert likelihood_of(model, text, 2) == pytest.approx(1 / 9)


@pytest.mark.parametrize("seed", range(10))
def test_shared_rollouts_equal_separate_ones_on_random_chains(shallow, seed):
    rng = np.random.default_rng(seed)
    successors, text = dict(enumerate(rng.permutation(4).tolist())), [0]
    while len(text) < 30:
        text.append(successors[text[-1]] if rng.random() < 0.7 else int(rng.integers(4)))
    n, start, expected = 1 + seed % 5, 1 + seed // 2, []
    for length in range(start, len(text) - n + 1):
        whole = text[:length]
        while len(whole) < len(text):
            whole.append(successors[whole[-1]])
        expected.append(overlap(whole[length:], text[length:], n))
    np.testing.assert_allclose(overlaps(chain(shallow, successors), text, n, start=start), expected)


@pytest.fixture(scope="module")
def half_known(tiny):
    """Runs of the model's own tokens, broken by others."""
    text = np.full(37, 5)
    for at in range(1, len(text)):
        text[at] = tiny.predict(text)[at - 1] if at % 6 else 39 + at // 6
    return text


def test_it_equals_greedy_decoding_in_transformers(transformers, tiny, tiny_folder, half_known):
    import torch

    peer, text = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder).eval(), half_known
    # A row for each prefix. From its end on, each token is replaced by the model's choice.
    rows = torch.tensor(text).repeat(len(text) - 1, 1)
    with torch.no_grad():
        for at in range(1, len(text)):
            rows[:at, at] = peer(rows[:at, :at]).logits[:, -1].argmax(-1)
    new = [row[length:] for length, row in enumerate(rows.numpy(), 1)]
    for n in (1, 3):
        expected = [overlap(each, text[-len(each) :], n) for each in new if len(each) >= n]
        assert 0 < np.mean(expected) < 1
        np.testing.assert_allclose(overlaps(tiny, text, n), expected)


def test_a_limit_stops_early_with_a_bound_above_it(tiny, half_known, monkeypatch):
    steps, step = [], extraction._decode
    monkeypatch.setattr(extraction, "_decode", lambda *args: steps.append(1) or step(*args))
    whole, needed = likelihood_of(tiny, half_known, 1), len(steps)
    assert whole / 2 < likelihood_of(tiny, half_known, 1, limit=whole / 2) <= whole
    assert len(steps) < 2 * needed
    assert likelihood_of(tiny, half_known, 1, limit=whole) == whole


@pytest.mark.parametrize(("wrong", "slots"), [([5], 1), ([2, 4, 6, 8], 4)])
def test_rollouts_get_the_slots_that_they_can_fill(shallow, wrong, slots, monkeypatch):
    text, widths, step = np.ones(30, int), set(), extraction._decode
    text[wrong] = 2
    monkeypatch.setattr(extraction, "_SLOTS", (1, 4, 16))
    monkeypatch.setattr(extraction, "_decode", lambda *args: widths.add(len(args[3])) or step(*args))
    overlaps(chain(shallow, {1: 1, 2: 1}), text, 2)
    assert widths == {slots}


def test_with_a_decoding_every_prefix_is_sampled(shallow):
    model, text = chain(shallow, {1: 2, 2: 3, 3: 1}), [1, 2, 3] * 10
    assert likelihood_of(model, text, 3, decoding=DpDecoding(1)) == 1
    noisy = [likelihood_of(model, text, 3, decoding=DpDecoding(0.9), seed=seed) for seed in (0, 0, 1)]
    assert 0 < noisy[0] == noisy[1] != noisy[2] < 1


def test_texts_that_are_too_short_or_too_long_are_refused(shallow):
    with pytest.raises(InputError, match="at least 11 tokens"):
        likelihood_of(shallow, np.arange(10))
    with pytest.raises(InputError, match="context of 40"):
        likelihood_of(shallow, np.arange(41))


def test_bfloat16_rolls_out_as_float32_does(shallow):
    model = chain(shallow, {1: 2, 2: 3, 3: 9, 4: 5, 9: 9})
    narrow = model.replace(params=jax.tree.map(lambda leaf: jax.numpy.asarray(leaf, "bfloat16"), model.params))
    text = np.tile([1, 2, 3, 4, 5], 6)
    assert likelihood_of(narrow, text, 2) == likelihood_of(model, text, 2) > 0
    assert narrow.generate(np.array([1]), max_new_tokens=3).tolist() == [2, 3, 9]
