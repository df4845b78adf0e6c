import numpy as np
import pytest
from hypothesis import given, strategies as st
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import jaxunlearn as ju
from jaxunlearn.lm.inference.texts import Text, windows

RNG = np.random.default_rng(0)


def token_losses(model, tokens):
    logits = np.asarray(model.logits(np.pad(tokens, (0, 64 - len(tokens)))), np.float64)[: len(tokens) - 1]
    return -log_softmax(logits, axis=-1)[np.arange(len(logits)), tokens[1:]], logits.argmax(axis=-1) == tokens[1:]


def test_ragged_texts_score_as_each_does_alone(tiny):
    texts = [RNG.integers(0, 50, length).tolist() for length in (8, 2, 40, 13)]
    # Padding is not told by its id, so a real end-of-text token keeps its loss.
    texts[2][20], texts[2][-1] = tiny.tokenizer.eos_id, 0
    texts[3][5] = int(np.argmax(tiny.logits(np.pad(texts[3][:5], (0, 59)))[4]))
    data, expected = ju.lm.dataset(tiny, texts), [token_losses(tiny, text) for text in texts]
    assert_allclose(ju.audit.per_sample_loss(tiny, data), [losses.mean() for losses, _ in expected], rtol=1e-5)
    assert_allclose(ju.lm.memorization_accuracy(tiny, data), [right.mean() for _, right in expected])
    pooled = np.concatenate([losses for losses, _ in expected]).mean()
    assert ju.lm.perplexity(tiny, data) == pytest.approx(np.exp(pooled), rel=1e-4)


def test_a_prompt_is_read_and_not_scored(tiny):
    prompt, text = tiny.tokenizer.encode("the cat"), tiny.tokenizer.encode(" sat on the mat")
    data = ju.lm.dataset(tiny, [" sat on the mat"], prompts=["the cat"])
    expected = token_losses(tiny, prompt + text)[0][-len(text) :].mean()
    assert ju.audit.per_sample_loss(tiny, data) == pytest.approx(expected, rel=1e-5)


def test_a_text_longer_than_the_context_is_one_row(tiny):
    text = RNG.integers(0, 50, 96).tolist()
    losses = np.concatenate([token_losses(tiny, text[:64])[0], token_losses(tiny, text[32:])[0][-32:]])
    data = ju.lm.dataset(tiny, [text])
    assert ju.audit.per_sample_loss(tiny, data) == pytest.approx(losses.mean(), rel=1e-5)
    assert ju.lm.extraction_likelihood(tiny, data).shape == (1,)


@given(st.lists(st.integers(1, 60), min_size=2, max_size=6), st.integers(2, 40), st.none() | st.integers(1, 30))
def test_windows_hold_each_target_once_with_context(runs, size, most):
    runs = runs[: len(runs) // 2 * 2]
    text = Text(np.arange(sum(runs)), np.repeat(np.arange(len(runs)) % 2 == 1, runs))
    assert [stretch.targets for stretch in text.stretches()] == runs[1::2]
    pieces, _, firsts = zip(*windows([text], size, most), strict=True)
    assert np.concatenate([tokens[mask] for tokens, mask in pieces]).tolist() == text.places.tolist()
    assert text.places[list(firsts)].tolist() == [each.tokens[each.start] for each in pieces]
    assert all(len(each.tokens) <= size and each.start >= min(size // 2, each.tokens[each.start]) for each in pieces)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ([[1, 2, 3], [], [4, 5]], {"ids": ["a", "b", "c"], "prompts": [[9]] * 3}, "ids 'b' are empty"),
        (["some text", ""], {}, "ids 1 are empty"),
        ("one text", {}, r"pass \[text\]"),
        ([], {}, "one or more"),
        ([[1, 10**6]], {}, "1000000 are outside"),
        ([[0.5, 1.0]], {}, "token ids"),
        (["text", None], {}, "all strings"),
        (["a b", "c d"], {"prompts": ["p"]}, "2 texts but 1 prompts"),
    ],
)
def test_bad_texts_are_named(tiny, texts, options, message):
    with pytest.raises(ju.InputError, match=message):
        ju.lm.dataset(tiny, texts, **options)


def test_a_text_too_short_for_el_is_named(tiny):
    data = ju.lm.dataset(tiny, [list(range(11)), list(range(10))], ids=["enough", "short"])
    with pytest.raises(ju.InputError, match="ids 'short' do not"):
        ju.lm.extraction_likelihood(tiny, data)
