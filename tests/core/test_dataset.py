import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import jaxunlearn as ju
from jaxunlearn.core.data.dataset import overlap
from tests.core.forms import FORMS, Source, in_form, matrix

X = np.array([[1.0, 0, 2], [0, 0, 3], [4, 5, 0], [0, 0, 0], [6, 7, 8]])
Y = np.array([0, 1, 0, 1, 2])
IDS = ["a", "b", "c", "d", "e"]


@pytest.mark.parametrize("form", FORMS)
def test_views_of_every_form_hold_the_rows_asked_for(form, tmp_path):
    data = ju.Dataset(in_form(form, X, tmp_path), Y, ids=IDS, subjects=[7, 7, 8, 9, 9], weights=[1, 2, 3, 4, 5])
    assert_array_equal(matrix(data), X)
    view = data[[4, 0, 2]][1:]
    assert_array_equal(matrix(view), X[[0, 2]])
    assert (view.ids.tolist(), view.subjects.tolist(), view.weights.tolist()) == (["a", "c"], [7, 8], [1, 3])
    assert data[Y == 1].ids.tolist() == ["b", "d"]
    assert matrix(data[:0]).shape == (0, 3)


@pytest.mark.parametrize("form", ["memmap", "source"])
def test_a_streamed_view_converts_to_numpy_and_stays_streamed_in_a_new_dataset(form, tmp_path):
    x = ju.Dataset(in_form(form, X, tmp_path))[[3, 1]].x
    assert_array_equal(np.asarray(x), X[[3, 1]])
    assert_array_equal(x[1], X[1])
    assert ju.Dataset(x).x is x


def test_read_only_rows_are_not_copied_and_a_source_is_not_read():
    frozen = X.copy()
    frozen.flags.writeable = False
    assert ju.Dataset(frozen).x is frozen
    source = Source(X)
    assert len(ju.Dataset(source, Y)[1:]) == 4
    assert source.rows_read == 0


def test_pandas_columns_are_taken_by_position():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"age": pandas.array([30, 40], "Int64"), "paid": [True, False]}, index=[1, 0])
    labels = pandas.Series(["no", "yes"], index=[1, 0], dtype="category")
    data = ju.Dataset(frame, labels, ids=frame.index, subjects=pandas.Series(["ann", "bo"], [1, 0], "string"))
    kept = ju.Request.subjects(pandas.Series(["ann"])).resolve(data).after
    assert (kept.x.tolist(), kept.y.tolist(), kept.ids.tolist()) == ([[40, 0]], ["yes"], [0])
    with pytest.raises(ju.InputError, match="missing"):
        ju.Dataset(frame, pandas.Series(["no", None], [1, 0]))


def test_ids_keep_all_64_bits():
    data = ju.Dataset(X[:2], ids=[2**62 + 1, 2**62])
    assert ju.Request.rows([2**62]).resolve(data).after.ids.tolist() == [2**62 + 1]


def test_columns_are_private_copies():
    labels = Y.copy()
    data = ju.Dataset(X, labels)
    labels[0] = 9
    assert data.y[0] == 0
    with pytest.raises(ValueError, match="read-only"):
        data.y[0] = 9


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_row_that_is_not_finite_is_refused_by_id_before_any_work(form, value, tmp_path):
    x = X.copy()
    x[2, 1] = value
    model = ju.Model.from_fn(lambda params, x: x, {})
    never = ju.Retrain(lambda data, seed: pytest.fail("trained on a broken row"))
    with pytest.raises(ju.InputError, match=r"NaN or infinity in the rows with ids 'c'\."):
        ju.unlearn(model, ju.Dataset(in_form(form, x, tmp_path), Y, ids=IDS), ju.Request.rows("a"), never)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": Y[:4]}, "5 rows but y has length 4"),
        ({"ids": [1, 2]}, "ids has length 2"),
        ({"subjects": [1]}, "subjects has length 1"),
        ({"weights": [1, 1]}, "weights has length 2"),
        ({"ids": [1, 2, 2, 3, 4]}, "repeated: 2"),
        ({"ids": [1, "2", "3", "4", "5"]}, "mix text"),
        ({"ids": [0.5, 1, 2, 3, 4]}, "float64"),
        ({"ids": [2**63, 1, 2, 3, 4]}, "64-bit"),
        ({"ids": np.arange(5)[:, None]}, "flat list"),
        ({"y": [0, 1, np.nan, 1, 1]}, "y holds NaN or infinity in the rows with ids 2"),
        ({"y": [0, 1, None, 1, 1]}, "missing"),
        ({"y": [[0], [1, 2], [0], [0], [0]]}, "same shape"),
        ({"weights": [1, 1, 1, -1, 1]}, "negative in the rows with ids 3"),
        ({"weights": [1, 1, 1, np.inf, 1]}, "weights holds NaN"),
        ({"weights": list("abcde")}, "one number a row"),
        ({"x": "table.csv"}, "not str"),
        ({"x": None}, "not NoneType"),
        ({"x": [[1, 2], [3]]}, "rectangular"),
        ({"x": [["a"]]}, "Encode it first"),
        ({"x": X + 1j}, "real numbers"),
        ({"x": {"a": X, "b": X[:2]}}, "common length"),
        ({"x": {"a": sparse.csr_array(X)}}, "must be dense"),
        ({"x": sparse.coo_array(X[0])}, "must be a matrix"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ju.InputError, match=message):
        ju.Dataset(**{"x": X} | arguments)


@pytest.mark.parametrize(
    ("rows", "message"), [([1, 1], "twice"), ([0, -5], "twice"), ([5], "5 rows"), ("a", "5 rows"), (None, "flat list")]
)
def test_bad_positions_are_refused(rows, message):
    with pytest.raises(ju.InputError, match=message):
        ju.Dataset(X)[rows]


def test_the_fingerprint_follows_the_contents_and_nothing_else():
    expected = ju.Dataset(X, Y).fingerprint
    for x in (sparse.csr_array(X), X.astype(np.int8), jnp.asarray(X, jnp.bfloat16), np.where(X == 0, -0.0, X)):
        assert ju.Dataset(x, Y).fingerprint == expected
    assert ju.Dataset(X[::-1], Y[::-1], ids=IDS, weights=np.ones(5)).fingerprint == expected
    for other in (ju.Dataset(X[:, ::-1], Y), ju.Dataset(X, Y[::-1]), ju.Dataset(X, Y, weights=[1, 1, 1, 1, 2])):
        assert other.fingerprint != expected


def test_the_fingerprint_ignores_the_width_of_text_labels():
    labels = np.array([["a", "bc"], ["d", "e"]])
    assert ju.Dataset(X[:2], labels).fingerprint == ju.Dataset(X[:2], labels.astype("U9")).fingerprint


def test_overlap_needs_both_id_and_content():
    data = ju.Dataset(X, Y)
    assert overlap(data, ju.Dataset(X[[0, 4, 2]], Y[[0, 4, 2]])).tolist() == [0, 2]
    assert overlap(data[1:], data[:2]).tolist() == [1]
