import numpy as np
from hypothesis import given, strategies as st
from numpy.testing import assert_allclose
from scipy.special import log_softmax

from jaxunlearn.lm.inference.packing import Packed, first_fit
from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.unlearning.micro_batches import Shape, packed
from jaxunlearn.lm.unlearning.outputs import Outputs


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
    batch, decoder = Packed.of(texts, [1, 1], 1, 70), tiny.to_nnx()
    logits = decoder.logits(decoder.read(batch.tokens, positions=batch.positions, ends=batch.ends)[0])[0]
    alone = [tiny.logits(np.pad(text.tokens, (0, 64 - len(text.tokens))))[: text.targets] for text in texts]
    assert_allclose(logits[:64], np.concatenate(alone), atol=1e-4)


def test_texts_that_begin_alike_are_read_once_and_score_as_each_does_alone(tiny):
    rng, shape = np.random.default_rng(0), Shape(2, 64, 16)
    stems = rng.integers(0, 200, (2, 30))
    rows = [np.append(stem[:shared], rng.integers(0, 200, 6)) for stem in stems for shared in (30, 30, 30, 22, 4)]
    texts = [Text.after(row, 2) for row in (*rows, rows[0], rows[1][:25])]
    assert sum(len(text.tokens) for text in texts) > 2 * 128
    assert packed(texts, shape)[0].count == 1
    for text, scores in zip(texts, Outputs(tiny, shape).scores(texts), strict=True):
        log_p = log_softmax(tiny.logits(np.pad(text.tokens, (0, 64 - len(text.tokens)))), axis=1)
        assert_allclose(scores.log_likelihood, log_p[text.places - 1, text.tokens[text.mask]], atol=1e-4)


@given(st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=13), max_size=12))
def test_each_target_sees_just_its_own_text_and_sharing_never_takes_more_rows(rows):
    tokens, homes = packed([Text.after(np.array(row), 1) for row in rows], Shape(1, 12, 4))
    assert tokens.count <= len({row for row, _ in first_fit([len(row) - 1 for row in rows], 12)})
    for row, (batch, places) in zip(rows, homes, strict=True):
        ids, positions, ends = (part[batch, 0] for part in tokens[:-1])
        for count, place in enumerate(places, 1):
            seen = np.flatnonzero(ends[: place + 1] > place)
            assert (ids[seen].tolist(), positions[seen].tolist()) == (row[:count], list(range(count)))
