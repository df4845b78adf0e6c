import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxunlearn as ju
from jaxunlearn import Request
from tests.core.forms import FORMS, Source, in_form, matrix

X = np.array([[1.0, 0, 0], [2, 5, 0], [3, 0, 0], [4, 6, 0]])


def dataset(x=X):
    return ju.Dataset(x, ["no", "yes", "no", "maybe"], ids=["u5", "u6", "u7", "u8"], subjects=[1, 2, 1, 3])


def parts(change):
    return [getattr(change, name).ids.tolist() for name in ("forget", "replacement", "retain", "after")]


def test_repeated_ids_are_fine_and_an_unknown_one_is_named():
    assert Request.rows(["u7", "u7"]).resolve(dataset()).forget.ids.tolist() == ["u7"]
    with pytest.raises(ju.RequestError, match=r"1 of 2 ids are not in the data: 'zz'\."):
        Request.rows(["u7", "u7", "zz"]).resolve(dataset())


@pytest.mark.parametrize("wanted", [Request.subjects([1]), Request.classes(["no"]), Request.rows({"u7", "u5"})])
def test_deletions(wanted):
    change = wanted.resolve(dataset())
    assert parts(change) == [["u5", "u7"], [], ["u6", "u8"], ["u6", "u8"]]
    with pytest.raises(ju.RequestError, match="forgotten earlier"):
        wanted.resolve(change.after)


@pytest.mark.parametrize("form", FORMS)
def test_revoking_touches_only_rows_that_use_the_column(form, tmp_path):
    data = dataset(in_form(form, X, tmp_path))
    change = Request.features(["c1" if form == "dict" else 1]).resolve(data)
    assert parts(change) == [["u6", "u8"], ["u6", "u8"], ["u5", "u7"], ["u5", "u6", "u7", "u8"]]
    assert_array_equal(matrix(change.forget), X[[1, 3]])
    assert_array_equal(matrix(change.after), X * [1, 0, 1])
    assert_array_equal(matrix(data), X)


def test_a_correction_is_not_truncated_to_the_datas_dtype():
    after = Request.corrections(["u6"], x=[[7.0, 1, 2]], y=["a longer label"]).resolve(dataset(X.astype(int))).after
    assert (after.x[1].tolist(), after.x.dtype, after.y[1]) == ([7, 1, 2], int, "a longer label")
    with pytest.raises(ju.RequestError, match="Convert them to int64"):
        Request.corrections(["u6"], x=[[0.5, 1, 2]]).resolve(dataset(X.astype(int)))


def test_a_request_keeps_its_own_copy_of_the_correction():
    x = np.ones((1, 3))
    request = Request.corrections(["u6"], x=x)
    x[:] = 9
    assert request.resolve(dataset()).replacement.x.tolist() == [[1, 1, 1]]


def test_deletion_wins_in_either_order():
    requests = [Request.corrections(["u5", "u6"], y=["yes", "no"]), Request.rows("u5")]
    for order in (requests, requests[::-1]):
        assert parts(Request.combine(order).resolve(dataset()))[:2] == [["u5", "u6"], ["u6"]]


def test_a_row_relabelled_into_a_forgotten_class_goes_with_it():
    request = Request.combine([Request.corrections("u6", y="maybe"), Request.classes("maybe")])
    assert request.resolve(dataset()).after.ids.tolist() == ["u5", "u7"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Request.rows([]), "matches nothing"),
        (lambda: Request.combine([]), "matches nothing"),
        (lambda: Request.features([2]), "already zero"),
        (lambda: Request.rows([5]), "ids are text"),
        (lambda: Request.rows(["u77"]), "'u77'"),
        (lambda: Request.rows(b"u7"), "numbers or text"),
        (lambda: Request.rows([True, False]), "bool"),
        (lambda: Request.subjects([1, 4]), "1 of 2 subjects are not in the data: 4"),
        (lambda: Request.classes(["never"]), "'never'"),
        (lambda: Request.features([3, -1]), "-1, 3. It has columns 0 to 2"),
        (lambda: Request.features(["age"]), "'age'"),
        (lambda: Request.corrections(["u5"]), "pass x, y or both"),
        (lambda: Request.corrections(["u5"], y=["no", "no"]), "1 ids but y has length 2"),
        (lambda: Request.corrections(["u5"], x=[[1, 2]]), r"shape \(3,\)"),
        (lambda: Request.corrections(["u5"], x=[[1, 2, np.nan]]), "NaN or infinity in the rows with ids 'u5'"),
        (lambda: Request.corrections(["u5"], y=[1]), "not of the kind"),
        (lambda: Request.corrections(["zz"], y=["no"]), "'zz'"),
        (lambda: Request.corrections(["u5", "u5"], y=["no", "yes"]), "different corrections of y: 'u5'"),
        (lambda: Request.combine(["u5"]), "list of requests"),
        (lambda: Request.combine(Request.rows("u5")), "list of requests"),
    ],
)
def test_bad_requests_are_named(build, message):
    with pytest.raises(ju.InputError, match=message):
        build().resolve(dataset())


@pytest.mark.parametrize(
    ("wanted", "message"),
    [(Request.subjects([1]), "no subjects"), (Request.classes([1]), "one label"), (Request.features([0]), "matrix")],
)
def test_a_request_needs_the_column_that_it_names(wanted, message):
    with pytest.raises(ju.RequestError, match=message):
        wanted.resolve(ju.Dataset(np.ones((3, 2, 2))))


def test_a_deletion_reads_no_row_and_allocates_nothing_the_size_of_the_data():
    count = 200_000
    source = Source(np.arange(count, dtype=float)[:, None])
    model = ju.Model.from_fn(lambda params, x: x, {})
    method = ju.Retrain(lambda data, seed: model)
    data = ju.Dataset(source, np.zeros(count), subjects=np.arange(count) // 2, weights=np.ones(count))
    first = ju.unlearn(model.trained_on(data), data, Request.rows([0]), method)
    source.rows_read = 0
    tracemalloc.start()
    try:
        second = ju.unlearn(
            first.model, first.data, Request.combine([Request.rows([5]), Request.subjects([9])]), method
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (len(second.data), source.rows_read) == (count - 4, 0)
    assert peak < count / 2  # one mask over the rows would take twice this


def test_copies_are_found_after_corrections_have_made_and_unmade_them():
    data = ju.Dataset([[1], [2], [3], [1]], [0, 0, 1, 0])
    data.view.table.prepare()
    for request in (ju.Request.corrections([1], x=[[3]], y=[1]), ju.Request.corrections([3], y=[1])):
        data = request.resolve(data).after
    assert [ju.Request.rows([row]).resolve(data).copies.tolist() for row in range(4)] == [[], [2], [1], []]
