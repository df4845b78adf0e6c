import zlib

import numpy as np
import pytest
from scipy.special import log_softmax

import jaxunlearn as ju
from jaxunlearn import lm
from jaxunlearn.lm.metrics.membership import mean_of_lowest

PROMPTS, TEXTS = ["", "Who is it?", "Say"], ["The cat sat on the mat.", " It is Ada, of Leeds.", " a"]


@pytest.fixture(scope="module")
def data(tiny):
    return lm.dataset(tiny, TEXTS, prompts=PROMPTS)


@pytest.fixture(scope="module")
def oracle(tiny):
    """For each text, the log-probabilities of its scored tokens, and of every token in their places."""
    found = []
    for prompt, text in zip(PROMPTS, TEXTS, strict=True):
        lead = [*tiny.tokenizer.prefix, *tiny.tokenizer.encode(prompt)]
        tokens, start = [*lead, *tiny.tokenizer.encode(text)], max(len(lead), 1)
        logits = np.asarray(tiny.logits(np.array([tokens + [0] * (64 - len(tokens))])), np.float64)[0]
        every = log_softmax(logits[start - 1 : len(tokens) - 1], axis=-1)
        found.append((every[np.arange(len(every)), tokens[start:]], every))
    return found


@pytest.mark.parametrize("k", [0.2, 0.5, 1])
def test_min_k_and_its_standardised_form(tiny, data, oracle, k):
    plain, standardised = [], []
    for own, every in oracle:
        mean = (np.exp(every) * every).sum(-1)
        deviation = np.sqrt((np.exp(every) * (every - mean[:, None]) ** 2).sum(-1))
        count = max(1, int(k * len(own)))
        plain.append(np.mean(sorted(own)[:count]))
        standardised.append(np.mean(sorted((own - mean) / deviation)[:count]))
    np.testing.assert_allclose(lm.min_k(tiny, data, k), plain, rtol=1e-5)
    np.testing.assert_allclose(lm.min_k_plus_plus(tiny, data, k), standardised, atol=2e-3)


def test_zlib_and_log_perplexity(tiny, data, oracle):
    ratios = [own.mean() / len(zlib.compress(text.encode())) for (own, _), text in zip(oracle, TEXTS, strict=True)]
    np.testing.assert_allclose(lm.zlib_ratio(tiny, data), ratios, rtol=1e-5)
    bits = [-np.log2(np.exp(own)).sum() for own, _ in oracle]
    np.testing.assert_allclose(lm.log_perplexity(tiny, data), bits, rtol=1e-5)


def test_the_count_survives_rounding():
    assert mean_of_lowest(np.arange(100.0), 0.29) == 14


@pytest.mark.parametrize("k", [0, 20, float("nan"), "0.2"])
def test_k_is_a_share(tiny, data, k):
    with pytest.raises(ju.UnlearningError, match=r"^k "):
        lm.min_k(tiny, data, k)
