import numpy as np
import pytest

import jaxunlearn as ju
from jaxunlearn.lm.data.rows import texts_of
from jaxunlearn.lm.inference.texts import scored


def test_a_batch_is_no_larger_than_the_texts_need(tiny):
    texts = texts_of(tiny, ju.lm.dataset(tiny, np.arange(48).reshape(3, 16)))
    for huge, usual in zip(scored(tiny, texts, batch_tokens=10**15), scored(tiny, texts), strict=True):
        np.testing.assert_array_equal(huge.log_likelihood, usual.log_likelihood)


def test_counts_are_limited(tiny):
    with pytest.raises(ju.InputError, match="over the limit"):
        tiny.generate([[1, 2]], max_new_tokens=10**15)
    with pytest.raises(ju.InputError, match="over the limit"):
        ju.lm.GradDiff(steps=10**12)
