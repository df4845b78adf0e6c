import numpy as np
from hypothesis import given, strategies as st
from numpy.testing import assert_allclose

from jaxunlearn.lm.inference.packing import Packed, first_fit
from jaxunlearn.lm.inference.texts import Text


@given(st.lists(st.integers(1, 20), max_size=30))
def test_pieces_do_not_overlap_and_at_most_one_row_is_half_empty(lengths):
    taken = np.zeros((len(lengths), 40), int)
    for length, (row, column) in zip(lengths, first_fit(lengths, 20), strict=True):
        taken[row, column : column + length] += 1
    assert taken.max(initial=0) <= 1
    assert not taken[:, 20:].any()
    assert sum(0 < used <= 10 for used in taken.sum(1)) <= 1


def test_packed_texts_are_read_as_each_is_alone(tiny):
    rng = np.random.default_rng(0)
    texts = [Text.after(rng.integers(0, 200, length), 1) for length in (41, 25)]  # longer than the window
    packed, decoder = Packed.of(texts, [1, 1], 1, 70), tiny.to_nnx()
    logits = decoder.logits(decoder.read(packed.tokens, positions=packed.positions, ends=packed.ends)[0])[0]
    alone = [tiny.logits(np.pad(text.tokens, (0, 64 - len(text.tokens))))[: text.targets] for text in texts]
    assert_allclose(logits[:64], np.concatenate(alone), atol=1e-4)
