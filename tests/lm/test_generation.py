import dataclasses
import math

import jax
import numpy as np
import pytest

from jaxunlearn.core.errors import InputError
from jaxunlearn.lm.inference import generation
from jaxunlearn.lm.inference.sampling import DpDecoding, LogitMixing, Sampler
from jaxunlearn.lm.transformer.tokens import likeliest

PROMPTS = ["the cat sat on the", "a", "in the west"]


def test_ragged_prompts_continue_as_whole_passes_do(tiny, monkeypatch):
    monkeypatch.setattr(generation, "_MOST_ROWS", 2)
    prompts = [tiny.tokenizer.encode(text) for text in PROMPTS]
    new = tiny.generate(prompts, max_new_tokens=30)
    for prompt, row in zip(prompts, new, strict=True):
        whole = np.pad([*prompt, *row], (0, 34 - len(prompt)))
        np.testing.assert_array_equal(tiny.predict(whole)[len(prompt) - 1 :][:30], row)
    assert tiny.generate(PROMPTS, max_new_tokens=30) == [tiny.tokenizer.decode(row) for row in new]
    assert tiny.generate([]) == []


def test_text_stops_at_the_end_token_and_ids_do_not(tiny):
    prompt = tiny.tokenizer.encode(PROMPTS[0])
    new = tiny.generate(prompt, temperature=1.0).tolist()
    ending = tiny.replace(tokenizer=dataclasses.replace(tiny.tokenizer, eos_id=new[5]))
    assert ending.generate(PROMPTS[0], temperature=1.0) == tiny.tokenizer.decode(new[: new.index(new[5])])
    assert ending.generate(prompt, temperature=1.0).tolist() == new
    assert tiny.generate(prompt, temperature=1.0, seed=1).tolist() != new


def test_an_empty_text_starts_from_the_end_token(tiny):
    assert tiny.generate("", temperature=1.0) == tiny.generate("<|endoftext|>", temperature=1.0)


@pytest.mark.parametrize(
    ("decoding", "expected"),
    [(DpDecoding(0.5), [0.516667, 0.266667, 0.216667]), (LogitMixing(0.5), [0.522879, 0.279491, 0.197630])],
)
def test_known_mixtures(decoding, expected):
    logits = np.log([0.7, 0.2, 0.1]) + 100
    np.testing.assert_allclose(jax.nn.softmax(decoding.logits(logits)), expected, atol=1e-5)
    draws = jax.jit(Sampler.__call__)(Sampler.of(0.0, decoding), np.tile(logits, (20_000, 1)), jax.random.key(0))
    np.testing.assert_allclose(np.bincount(draws) / 20_000, expected, atol=0.015)


def test_known_epsilons():
    assert DpDecoding(0.5).epsilon(3, 2) == pytest.approx(2 * math.log(4))
    assert DpDecoding(0.2).epsilon(50_257, 1) == pytest.approx(9.438690)
    assert (DpDecoding(0).epsilon(3, 1), DpDecoding(1).epsilon(3, 1)) == (0, math.inf)


@pytest.mark.parametrize("weight", [-0.1, 1.1, math.nan, "0.5", True])
def test_bad_weights_are_refused(weight):
    with pytest.raises(InputError, match="from 0 to 1"):
        DpDecoding(weight)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_tokens": 64}, "context of 64"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"decoding": 0.5}, "DpDecoding"),
        ({"seed": 0.5}, "seed"),
    ],
)
def test_bad_settings_are_refused(tiny, options, message):
    with pytest.raises(InputError, match=message):
        tiny.generate("a", **options)


def test_a_tie_goes_to_the_first_token_and_one_nan_to_none():
    logits = np.float32([[1, 3, 3], [-np.inf, -np.inf, -9], [5, np.nan, 7], [np.inf, 0, np.nan]])
    assert jax.jit(likeliest)(logits).tolist() == [1, 2, 3, 3]


def test_a_diverged_model_is_an_error(tiny):
    broken = tiny.replace(params=jax.tree.map(lambda leaf: np.full_like(leaf, np.nan), tiny.params))
    with pytest.raises(InputError, match="not finite"):
        broken.generate("a", temperature=1.0)


@pytest.mark.parametrize("penalty", [None, 1.5])
def test_prompts_of_one_token_continue_as_they_do_beside_a_longer_one(tiny, penalty):
    sampler, prompts = Sampler(np.float32(0.3), None, repetition_penalty=penalty), [[7], [0], [200]]
    alone, beside = (generation.continued(tiny, each, 32, sampler, 0) for each in (prompts, [*prompts, [1, 2]]))
    np.testing.assert_array_equal(alone, beside[:3])


def test_each_prompt_keeps_its_own_temperature_when_they_are_sorted_into_batches(tiny, monkeypatch):
    monkeypatch.setattr(generation, "_MOST_ROWS", 2)
    prompts = [tiny.tokenizer.encode(text) for text in PROMPTS]
    new = generation.continued(tiny, prompts, 30, Sampler(np.float32([[1e-6], [5], [1e-6]]), None), 0)
    assert (new == tiny.generate(prompts, max_new_tokens=30)).all(1).tolist() == [True, False, True]
