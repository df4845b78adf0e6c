"""A DataFrame of mixed columns comes back as it went in. pandas itself is the oracle."""

import datetime
import pickle
import subprocess
import sys
import uuid
from decimal import Decimal

import numpy as np
import optax
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, strategies as st
from pandas.testing import assert_frame_equal

import jaxunlearn as ju
from jaxunlearn import Request
from jaxunlearn.checkpoint import arrays
from jaxunlearn.core.data.dataset import frame_of, is_mixed
from jaxunlearn.core.data.frames import blanked

TIMES = pd.to_datetime(["2021-10-31 00:30", "2021-10-31 01:30", None, "1969-07-20 20:17"])
EVERY_KIND = pd.DataFrame(
    {
        "int": [1, 2, 0, 2**60 + 1],
        "small": np.array([1, 2, 3, 4], np.uint8),
        "float": [0.5, np.nan, -0.0, 3],
        "single": np.array([0.1, 2, np.nan, 4], np.float32),
        "flag": [True, False, True, False],
        "Int": pd.array([1, None, 3, 2**60 + 1], "Int64"),
        "Float": pd.array([0.1, None, 3, 4], "Float32"),
        "boolean": pd.array([True, None, False, True], "boolean"),
        "str": ["a", None, "", "é\0"],
        "string": pd.array(["a", None, "1", "nan"], "string[python]"),
        "object": pd.Series(["a", None, np.nan, pd.NA], dtype=object),
        "flags": pd.Series([True, None, False, True], dtype=object),
        "anything": pd.Series([Decimal("1.10"), uuid.UUID(int=1), b"\0", TIMES[0].tz_localize("Asia/Tokyo")]),
        "dates": [datetime.date(2020, 2, 29), None, datetime.date(1970, 1, 1), datetime.date(1, 1, 1)],
        "category": pd.Categorical(["b", "a", None, "b"], ["z", "b", "a"]),
        "ordered": pd.Categorical([3, 1, 3, None], [3, 2, 1], ordered=True),
        "bins": pd.cut([1, 5, 9, 50], [0, 2.5, 10]),
        "naive": TIMES.as_unit("s"),
        "zoned": TIMES.tz_localize("UTC").tz_convert("Europe/Paris").as_unit("ns"),
        "offset": TIMES.tz_localize(datetime.timezone(datetime.timedelta(hours=5, minutes=30))),
        "wait": TIMES - TIMES[0],
        "arrow text": pd.array(["a", None, "b", "c"], pd.ArrowDtype(pa.string())),
        "arrow int": pd.array([1, None, 3, 4], "int32[pyarrow]"),
        "arrow flag": pd.array([True, None, False, True], "bool[pyarrow]"),
        "arrow time": pd.array(TIMES.tz_localize("UTC"), pd.ArrowDtype(pa.timestamp("us", "UTC"))),
        "arrow date": pd.array([datetime.date(2020, 2, 29), None] * 2, pd.ArrowDtype(pa.date32())),
    }
)
PEOPLE = pd.DataFrame(
    {
        "age": [31, 42, 53, 64],
        "income": [1.5, np.nan, 3.5, 987654.321],
        "city": pd.Categorical(["Oslo", "Bern", "Oslo", "Zanzibar"], ["Bern", "Oslo", "Unused", "Zanzibar"]),
        "note": ["late", None, "early", "call Quetzalcoatl"],
        "seen": TIMES.tz_localize("UTC"),
    }
)
NUMBERS = pd.DataFrame({"age": [31, 42, 53], "income": np.float32([0.1, 2, 3]), "member": [True, False, True]})


def same(ours, theirs):
    assert_frame_equal(ours, theirs.reset_index(drop=True), check_exact=True)
    for name in ours.columns[ours.dtypes == np.dtype(object)]:
        assert list(map(repr, ours[name])) == list(map(repr, theirs[name]))


def after(data, *requests):
    return Request.combine(requests).resolve(data).after


def adding(frame, first=100):
    return Request.additions(ju.Dataset(frame, ids=range(first, first + len(frame))))


def test_every_kind_of_column_comes_back(tmp_path):
    data = ju.Dataset(EVERY_KIND)
    ju.save(data, tmp_path)
    for each in (data, ju.load(tmp_path), pickle.loads(pickle.dumps(data))):
        same(each.x, EVERY_KIND)
        assert each.fingerprint == data.fingerprint
    same(pd.concat([chunk for _, chunk in data.chunks(3)], ignore_index=True), EVERY_KIND)
    same(data[[2, 0]].x, EVERY_KIND.iloc[[2, 0]])
    same(data[:0].x, EVERY_KIND[:0])
    same(frame_of(data[1:], np.array([1]), ["zoned", "int"]), EVERY_KIND.loc[[2], ["zoned", "int"]])


def test_every_kind_of_column_takes_its_own_values_as_objects():
    data, loose = ju.Dataset(EVERY_KIND), EVERY_KIND.drop(columns="bins").astype(object).assign(bins=EVERY_KIND.bins)
    grown = after(data, adding(loose))
    same(grown.x, pd.concat([EVERY_KIND] * 2))
    assert grown.row_hashes[4:].tolist() == data.row_hashes.tolist()


@pytest.mark.parametrize("name", EVERY_KIND.columns)
def test_every_kind_of_column_is_hashed_and_can_be_revoked(name):
    frame = EVERY_KIND[[name]].assign(other="x")
    data = ju.Dataset(frame)
    assert data.row_hashes[0] != data.row_hashes[1]
    revoked = after(data, Request.features([name]))
    same(revoked.x, blanked(frame, [name]))
    same(pickle.loads(pickle.dumps(revoked)).x, revoked.x)
    assert revoked.x[name].nunique(dropna=False) == 1
    assert revoked.x[name].notna().all()
    assert str(revoked.x[name].dtype) == str(frame[name].dtype)
    assert revoked.fingerprint == ju.Dataset(revoked.x).fingerprint


def test_neither_side_can_change_the_other():
    frame = EVERY_KIND.copy()
    data = ju.Dataset(frame)
    for each in (frame, data.x, data.read(), frame_of(data)):
        for name in each:
            each.loc[0, name] = each.loc[3, name]
    same(data.x, EVERY_KIND)
    same(data.read(), EVERY_KIND)


def test_a_frame_of_numbers_stays_a_matrix_until_it_needs_more(tmp_path):
    data = ju.Dataset(NUMBERS)
    ju.save(data, tmp_path)
    assert isinstance(data.x, np.ndarray)
    same(frame_of(ju.load(tmp_path)), NUMBERS)
    new = pd.DataFrame({"member": [False], "income": [np.nan], "age": [7]})
    grown = after(after(data, Request.corrections([1], x=[[42, 0.3, 0]])), adding(new))
    expected = pd.concat([NUMBERS.assign(income=[0.1, 0.3, 3]), new]).astype(NUMBERS.dtypes)
    same(grown.x, expected)
    assert grown.fingerprint == ju.Dataset(expected, ids=range(4)).fingerprint
    assert after(grown, Request.rows([100])).fingerprint == ju.Dataset(expected[:3]).fingerprint
    with pytest.raises(ju.RequestError, match=r"'age' holds int64.*1\.5"):
        frame_of(after(data, Request.corrections([1], x=[[1.5, 0, 0]])))


def test_long_integers_beside_floats_are_not_rounded():
    same(frame_of(ju.Dataset(frame := NUMBERS.assign(account=2**60 + np.arange(3)))), frame)


@pytest.mark.parametrize(
    ("request_", "gone"),
    [
        (Request.rows([3]), ["Zanzibar", "Quetzalcoatl", 987654.321]),
        (Request.corrections([3], x=PEOPLE[:1].reset_index(drop=True)), ["Zanzibar", "Quetzalcoatl", 987654.321]),
        (Request.features(["city", "note", "income"]), ["Zanzibar", "Oslo", "Unused", "early", 987654.321]),
        (None, ["Zanzibar", "Quetzalcoatl", 987654.321]),
    ],
)
def test_nothing_kept_holds_a_forgotten_value(request_, gone, tmp_path, monkeypatch):
    data, written, write = ju.Dataset(PEOPLE), [], arrays.write
    # The files are compressed, so look at what goes into them.
    monkeypatch.setattr(arrays, "write", lambda folder, *rest: written.append(rest[0]) or write(folder, *rest))

    def traces(rows, folder):
        ju.save(rows, folder)
        kept = [rows, written[-1], (folder / "manifest.json").read_bytes(), ju.load(folder).x]
        content = pickle.dumps(kept + [rows.x] * (request_ is not None))
        return [each for each in gone if (each.encode() if isinstance(each, str) else np.float64(each).data) in content]

    assert traces(data, tmp_path / "before") == gone
    assert traces(data[:3] if request_ is None else after(data, request_), tmp_path / "after") == []


def test_categories_follow_the_rows():
    data = ju.Dataset(PEOPLE)
    change = Request.combine([Request.rows([0, 3]), adding(PEOPLE[:1].assign(city="Cairo"))]).resolve(data)
    for rows in (change.before, change.forget, data):
        assert rows.x.city.dtype == PEOPLE.city.dtype
    for rows in (change.after, change.retain, change.replacement):
        assert rows.x.city.cat.categories.tolist() == ["Bern", "Cairo", "Oslo", "Unused"]
    # The added row's dtype still lists the erased person's city.
    assert "Zanzibar" not in after(change.after, adding(PEOPLE[:1], 200)).x.city.cat.categories


def test_a_new_ordered_category_needs_its_place():
    def sizes(values, order):
        return pd.DataFrame({"size": pd.Categorical(values, order, ordered=True)})

    data = ju.Dataset(sizes(["S", "L"], ["S", "L"]))
    same(after(data, adding(sizes(["M"], ["XS", "S", "M", "L"]))).x, sizes(["S", "L", "M"], ["S", "M", "L"]))
    for unplaced in (pd.DataFrame({"size": ["M"]}), sizes(["M"], ["M"]), sizes(["M"], ["L", "M", "S"])):
        with pytest.raises(ju.RequestError, match="place of the new 'M' is unknown"):
            after(data, adding(unplaced))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("age", 1.5),
        ("age", np.nan),
        ("age", "31"),
        ("age", 1e30),
        ("income", "n/a"),
        ("city", 7),
        ("note", 7),
        ("seen", "2021-01-02"),
        ("seen", pd.Timestamp("2021-01-02")),
        ("seen", pd.Timestamp("2021-01-02 00:00:00.000000001", tz="UTC")),
    ],
)
def test_a_value_that_does_not_fit_is_refused(name, value):
    data, row = ju.Dataset(PEOPLE.assign(seen=PEOPLE.seen.dt.as_unit("us"))), PEOPLE[:1].assign(**{name: value})
    for request in (adding(row), Request.corrections([0], x=row)):
        with pytest.raises(ju.RequestError, match=f"Column '{name}' holds .* do not fit"):
            request.resolve(data)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: after(ju.Dataset(PEOPLE), adding(PEOPLE.drop(columns="note"))), "lacks columns 'note'"),
        (lambda: after(ju.Dataset(PEOPLE), adding(PEOPLE.assign(pet="cat"))), "unknown columns 'pet'"),
        (lambda: after(ju.Dataset(PEOPLE), adding(["text"])), "Pass a DataFrame"),
        (lambda: after(ju.Dataset(np.eye(5)), adding(PEOPLE)), "must be numbers, but column 'income' has missing"),
        (lambda: ju.Dataset(PEOPLE.assign(tags=[["a"]] * 4)), "'tags' holds values of type 'list'"),
        (lambda: ju.Dataset(PEOPLE.assign(month=TIMES.to_period("M"))), r"'month' has the dtype period\[M\]"),
        (lambda: ju.Dataset(PEOPLE.assign(span=pd.interval_range(0, 4))), "'span' has the dtype interval"),
        (lambda: ju.Dataset(PEOPLE.set_axis(list("abcdd"), axis=1)), "Rename the columns"),
        (lambda: ju.Dataset(PEOPLE.assign(income=np.inf)), "infinity"),
    ],
)
def test_rows_that_cannot_be_held_are_refused(make, message):
    with pytest.raises(ju.InputError, match=message):
        make()


def test_models_of_numbers_point_to_pipelines():
    labels, recipe = (
        [0, 1, 0, 1],
        ju.Recipe(
            lambda key: ju.Model.from_fn(lambda w, x: x @ w, np.ones((5, 2))), optax.sgd(1), epochs=1, batch_size=2
        ),
    )
    data, numbers = ju.Dataset(PEOPLE, labels), ju.Dataset(NUMBERS, labels[:3])
    network, linear = recipe.build(None), ju.linear.fit(numbers)
    for call in (
        lambda: ju.linear.fit(data),
        lambda: ju.train(recipe, data),
        lambda: ju.sisa.fit(recipe, data, shards=2),
        lambda: ju.pretrained.fit(lambda rows: rows, data),
        lambda: network.predict(PEOPLE),
        lambda: ju.unlearn(network, data, Request.rows([0])),
        lambda: ju.unlearn(linear, numbers, Request.corrections([0], x=NUMBERS[:1].assign(income=np.nan))),
    ):
        with pytest.raises(ju.InputError, match="Pipeline"):
            call()


ROW = st.fixed_dictionaries(
    {
        "note": st.sampled_from(["", "a b", "c", None]),
        "city": st.sampled_from(["Bern", "Oslo", "Rome", "Riga", None]),
        "income": st.sampled_from([0, 1, 2.5, np.nan]),
    }
)


@given(st.lists(ROW, min_size=2, max_size=4), st.data())
def test_any_history_equals_the_same_edits_of_a_frame(first, draw):
    def table(rows):
        frame = pd.DataFrame(list(rows.values()), list(rows), ["income", "city", "note"], object)
        return frame.astype({"income": float, "city": "str", "note": "str"}).astype({"city": "category"})

    rows, revoked = dict(enumerate(first)), []
    rows[0] = rows[0] | {"city": "Bern"}
    data = ju.Dataset(table(rows))
    for step in range(draw.draw(st.integers(1, 4))):
        kind, key = (
            draw.draw(st.sampled_from(["rows", "correct", "add", "revoke"])),
            draw.draw(st.sampled_from([*rows])),
        )
        if kind == "rows" and len(rows) > 1:
            request = Request.rows([key])
            del rows[key]
        elif kind == "revoke" and not revoked and any(row["city"] for row in rows.values()):
            request, revoked = Request.features(["city"]), ["city"]
        else:
            key = key if kind == "correct" else 10 + step
            rows[key] = draw.draw(ROW)
            new = pd.DataFrame([rows[key]])
            request = Request.corrections([key], x=new) if kind == "correct" else adding(new, key)
        data = after(data, request)
        data = pickle.loads(pickle.dumps(data)) if draw.draw(st.booleans()) else data
        expected = blanked(table(rows), revoked)
        assert is_mixed(data)
        assert data.ids.tolist() == list(rows)
        same(data.x, expected)
        assert data.fingerprint == ju.Dataset(expected).fingerprint


def test_pandas_is_not_imported_until_a_frame_is_wanted():
    code = "import sys, jaxunlearn as ju; ju.Dataset([[1]]).fingerprint; sys.exit('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
