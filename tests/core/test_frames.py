"""Who is meant, and which column is which."""

import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, strategies as st
from numpy.testing import assert_array_equal

import jaxunlearn as ju
from jaxunlearn import Request
from jaxunlearn.core.data.keys import key_form

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), columns=["age", "income", "debt"])
LABELS = FRAME.age + FRAME.debt / 2 > 0
OTHER_ORDER = ["debt", "age", "income"]


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {"x": FRAME.sample(frac=1, random_state=0)},
        lambda: {"x": FRAME[10:]},
        lambda: {"x": FRAME.set_axis([str(row + 1) for row in range(40)])},
        lambda: {"x": FRAME.set_axis(pd.MultiIndex.from_product([["a", "b"], range(20)]))},
        lambda: {"x": FRAME.to_numpy()[10:], "y": LABELS[10:]},
        lambda: {"x": FRAME.assign(loan_id=range(1, 41))},
        lambda: {"x": FRAME.assign(customer_no=range(1, 41))},
        lambda: {"x": FRAME.sample(frac=1, random_state=0).reset_index()},
        lambda: {"x": FRAME.assign(**{"Unnamed: 0": range(40)[::-1]})},
        lambda: {"x": pa.table({"customerId": range(1, 41)})},
    ],
)
def test_an_id_that_could_mean_two_rows_is_refused(arguments, tmp_path):
    data = ju.Dataset(**arguments())
    ju.save(data, tmp_path)
    for request in (Request.rows([17]), Request.corrections([17], x=data.x[:1])):
        for each in (data, data[5:], ju.load(tmp_path)):
            with pytest.raises(ju.RequestError, match=r"could mean two rows.*ids=frame.index"):
                request.resolve(each)


def test_ids_settle_which_row_is_meant():
    shuffled = FRAME.sample(frac=1, random_state=0)
    for ids, row in ((shuffled.index, FRAME.loc[17]), (range(40), shuffled.iloc[17])):
        assert_array_equal(Request.rows([17]).resolve(ju.Dataset(shuffled, ids=ids)).forget.x, [row])
    wider = FRAME.assign(paid=range(1, 41), price_index=FRAME.age)
    for plain in (FRAME, FRAME.set_axis([f"row {row}" for row in range(40)]), wider):
        assert_array_equal(Request.rows([17]).resolve(ju.Dataset(plain)).forget.x, [plain.iloc[17]])


def test_columns_whose_labels_are_in_another_order_are_refused():
    with pytest.raises(ju.InputError, match="subjects and x have the same row labels in different orders"):
        ju.Dataset(FRAME[::-1], subjects=pd.Series(range(40)))
    with pytest.raises(ju.InputError, match="ids and x have the same row labels"):
        Request.corrections([9, 2, 4], x=FRAME.loc[[2, 9, 4]])


@pytest.mark.parametrize(
    "twin", ["C-7", "c-7 ", "\N{NO-BREAK SPACE}c-7", "ｃ-7", "c\N{ZERO WIDTH SPACE}-7", "c - 7", "c\N{EN DASH}7"]
)
@pytest.mark.parametrize(("kind", "column"), [(Request.subjects, "subjects"), (Request.rows, "ids")])
def test_a_key_that_is_spelt_alike_must_be_named_or_left(twin, kind, column):
    data = ju.Dataset(np.eye(3), **{column: ["c-7", twin, "c-70"]})

    def left(request):
        return getattr(request.resolve(data).after, column).tolist()

    for named in ("c-7", twin):
        with pytest.raises(ju.RequestError, match="spelt like"):
            left(kind([named]))
    assert left(kind(["c-7", twin])) == left(Request.combine([kind("c-7"), kind(twin)])) == ["c-70"]
    assert left(kind(["c-7"], leave_similar=True)) == [twin, "c-70"]
    with pytest.raises(ju.RequestError, match="It has 'c-70': did you mean"):
        left(kind(["C-70"]))


@given(st.lists(st.text("aAßé ́ﬁf", min_size=1, max_size=3), min_size=1, max_size=8), st.data())
def test_a_request_erases_every_spelling_or_nothing(subjects, draw):
    named = draw.draw(st.sets(st.sampled_from(subjects), min_size=1))
    data = ju.Dataset(np.ones((len(subjects), 1)), subjects=subjects)
    kept = [each for each in subjects if each not in named]
    if {*map(key_form, kept)} & {*map(key_form, named)}:
        with pytest.raises(ju.RequestError, match="spelt like"):
            Request.subjects(named).resolve(data)
    else:
        assert Request.subjects(named).resolve(data).after.subjects.tolist() == kept


@pytest.mark.parametrize("key", ["1.23450E+15", "1,2345E+15", "1.2345e+17", "1E+15"])
def test_keys_that_lost_digits_are_refused(key):
    with pytest.raises(ju.InputError, match="lost digits"):
        ju.Dataset(np.eye(2), subjects=[key, key])
    with pytest.raises(ju.InputError, match="lost digits"):
        Request.subjects([key])
    assert len(ju.Dataset(np.eye(2), subjects=["ann+1@example.org", "12e45"])) == 2


def test_a_model_reads_a_frame_by_name(tmp_path):
    model = ju.linear.fit(ju.Dataset(FRAME, LABELS))
    ju.save(model, tmp_path)
    for each in (model, ju.load(tmp_path)):
        np.testing.assert_allclose(each.logits(FRAME[OTHER_ORDER]), model.logits(FRAME.to_numpy()), atol=1e-12)
    with pytest.raises(ju.InputError, match="lacks columns 'debt', and has the unknown columns 'dept'"):
        model.predict(FRAME.rename(columns={"debt": "dept"}))


def test_requests_go_by_name():
    data, other = ju.Dataset(FRAME, LABELS), ju.Dataset(FRAME[OTHER_ORDER], LABELS)
    model, fixed = ju.linear.fit(data), FRAME.loc[[3]] + 1
    by_name = Request.combine([Request.features("debt"), Request.corrections([3], x=fixed[["income", "debt", "age"]])])
    by_position = Request.combine([Request.features(2), Request.corrections([3], x=fixed.to_numpy())])
    expected = ju.unlearn(model, data, by_position)
    for each in (data, other):
        assert_array_equal(ju.unlearn(model, each, by_name).data.x, expected.data.x)
    with pytest.raises(ju.RequestError, match="could mean either"):
        ju.unlearn(model, other, by_position)


def test_partial_rows_go_by_name():
    model, method = ju.linear.fit(ju.Dataset(FRAME, LABELS)), ju.linear.SecondOrder("stored")
    plain, other = (
        ju.unlearn(model, ju.Dataset(x[:5], LABELS[:5], partial=True), Request.rows([1]), method).model.coef
        for x in (FRAME.to_numpy(), FRAME[OTHER_ORDER])
    )
    assert_array_equal(other, plain)


def test_corrected_targets_go_by_name():
    data = ju.Dataset(FRAME[["age"]], FRAME[["income", "debt"]])
    request = Request.corrections([0], y=pd.DataFrame({"debt": [2.0], "income": [1.0]}))
    assert request.resolve(data).after.y[0].tolist() == [1, 2]


def test_rows_that_are_series_go_by_name():
    data, row = ju.Dataset(FRAME, LABELS), FRAME.loc[4, OTHER_ORDER]
    assert_array_equal(Request.corrections([3], x=[row]).resolve(data).replacement.x, FRAME.loc[[4]])
    with pytest.raises(ju.InputError, match="labels differ"):
        Request.corrections([3, 5], x=[row, FRAME.loc[4]])


def test_columns_that_are_labelled_by_numbers_go_by_label(tmp_path):
    """As those of a file with no header are, once its first column is taken out as the target."""
    frame = FRAME.set_axis([1, 2, 3], axis=1)
    data = ju.Dataset(frame, LABELS)
    ju.save(ju.linear.fit(data), tmp_path)
    model = ju.load(tmp_path)
    np.testing.assert_allclose(model.logits(frame[[3, 1, 2]]), model.logits(frame.to_numpy()), atol=1e-12)
    assert_array_equal(model.to_sklearn().predict(frame), model.predict(frame))
    with pytest.raises(ju.RequestError, match="labels of columns or positions"):
        Request.features([1]).resolve(data)
    assert Request.features([3]).resolve(data).columns == (2,)
    assert Request.features([1]).resolve(ju.Dataset(pd.DataFrame(FRAME.to_numpy()))).columns == (1,)


@pytest.mark.parametrize("label", ["yse", "Yes", "yes ", "yess"])
def test_a_mistyped_label_is_no_new_class(label):
    data = ju.Dataset(np.eye(3), ["yes", "no", "grade 1"])
    with pytest.raises(ju.RequestError, match="is new, but is like 'yes'"):
        Request.corrections([1], y=[label]).resolve(data)
    assert Request.corrections([1], y=[label], allow_new=True).resolve(data).after.y[1] == label
    assert Request.corrections([0, 1], y=["maybe", "grade 2"]).resolve(data).after.y[1] == "grade 2"


def test_uuids_are_keys_with_their_usual_text():
    keys = [uuid.UUID(int=number) for number in range(3)]
    data = ju.Dataset(np.eye(3), ids=pd.Series(keys))
    assert Request.rows([keys[0], str(keys[2])]).resolve(data).after.ids.tolist() == [str(keys[1])]
