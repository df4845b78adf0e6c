import shutil

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge

import jaxunlearn as ju
from jaxunlearn.curvature.convex.preconditioners.inverse import Inverse
from tests.store.tables import ODD, answers, assert_alike, customers, files, fit, found_in, without, write

ROWS = customers()
TRACES = [*ODD.values(), "odd-loan-1", "odd-loan-2"]


@pytest.mark.parametrize(
    ("model", "options"),
    [("logistic", {}), ("svm", {}), ("ridge", {}), ("sisa", {}), ("sisa", {"id": None, "drop": ["amount", "loan"]})],
)
def test_after_a_request_the_store_is_one_that_never_had_the_person(model, options, tmp_path):
    store = fit(tmp_path / "all", ROWS, model, **options)
    before = answers(store, ROWS)
    assert found_in(store.folder, ODD.values()) == list(ODD.values())
    receipt = store.forget(subjects=[ODD["customer"]])
    assert (receipt.rows, receipt.rows_left) == (2, 238)
    fresh = fit(tmp_path / "fresh", without(ROWS, ODD["customer"]), model, **options)
    assert_alike(store, fresh, ROWS, bitwise=model == "sisa")
    assert not np.array_equal(before, answers(store, ROWS))
    assert not found_in(store.folder, TRACES)
    assert store.verify(replay=True) == []
    assert store.erased(subject=ODD["customer"]) == receipt
    assert store.erased(subject="C-7") is None


@pytest.mark.parametrize("model", ["logistic", "ridge"])
def test_the_model_is_scikit_learns_on_standardised_and_one_hot_columns(model, tmp_path):
    store, kept = fit(tmp_path / "store", ROWS, model), without(ROWS, "C-3", ODD["customer"])
    store.forget(subjects=["C-3", ODD["customer"]])
    numbers = np.array([[float(row[name] or "nan") for name in ("age", "income")] for row in kept])
    scaled = np.nan_to_num((numbers - np.nanmean(numbers, axis=0)) / np.nanstd(numbers, axis=0))
    x = np.hstack([scaled, [[row["city"] == city for city in ("Bonn", "Köln", "Oslo")] for row in kept]])
    if model == "ridge":
        expected = Ridge().fit(x, [float(row["amount"]) for row in kept]).predict(x)
    else:
        expected = (
            LogisticRegression(solver="newton-cg", tol=1e-12).fit(x, [row["paid"] for row in kept]).predict_proba(x)
        )
    np.testing.assert_allclose(answers(store, kept), expected, rtol=0, atol=1e-6)


def test_sisa_learns_and_replays_only_the_shard_that_held_the_person(tmp_path):
    store = fit(tmp_path / "store", ROWS, "sisa")
    unseen = customers(seed=1)
    assert np.mean(answers(store, unseen).argmax(axis=1) == [row["paid"] == "yes" for row in unseen]) > 0.75

    def checkpoints():
        return {path.name for path in store.folder.glob("parts/*.npz")}

    before, preview = checkpoints(), store.preview(subjects=ODD["customer"])
    store.forget(subjects=ODD["customer"])
    assert len(before) == len(checkpoints()) == 9
    assert len(before - checkpoints()) in (1, 2)
    assert 0.1 < preview.share_retrained < 0.5


@pytest.mark.parametrize("model", ["logistic", "sisa"])
def test_a_class_a_column_and_a_correction(model, tmp_path):
    rows = [row | {"paid": "disputed"} if row["customer"] == "C-9" else row for row in ROWS]
    # Without this column and that class, the model has the shape of the other tests', and needs no programs of its own.
    rows = [row | {"rent": f"{at % 7}001.125"} for at, row in enumerate(rows)]
    store, traces = fit(tmp_path / "store", rows, model), ["disputed", "3001.125"]
    assert found_in(store.folder, traces) == traces
    store.forget(subjects=["C-9"], features=["RENT"])
    store.correct(
        write(tmp_path / "fix.csv", [{"Loan": "007", "City": "Graz", "age": "", "paid": "no"}]), blanks="erase"
    )
    rows = [row | {"city": "Graz", "age": "", "paid": "no"} if row["loan"] == "007" else row for row in rows]
    fresh = fit(tmp_path / "fresh", without(rows, "C-9"), model, drop=["amount", "rent"])
    assert_alike(store, fresh, ROWS, bitwise=model == "sisa")
    assert not found_in(store.folder, traces)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"ids": ["7"]}, "not in the store: '7'"),
        ({"subjects": ["C-2", "C-1"]}, "1 of 2 subjects.*'C-1'.*erased by the requests 'first'"),
        ({}, "matches nothing"),
        ({"features": ["paid"]}, "Only an input column"),
        ({"features": ["amount"]}, "dropped at the fit"),
        ({"features": ["incme"]}, "Did you mean 'income'"),
        ({"features": ["age", "city", "income"]}, "nothing to train on"),
        ({"ids": [row["loan"] for row in ROWS if row["paid"] == "no"], "skip_unknown": True}, "two classes"),
        ({"ids": [1.5]}, "text or whole numbers"),
        ({"ids": ["007"], "request_id": "two\nlines"}, "one line"),
    ],
)
def test_a_refused_request_changes_nothing(request_, message, store):
    before = files(store.folder)
    with pytest.raises(ju.InputError, match=message):
        store.forget(**request_)
    assert files(store.folder) == before


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"loan": "999", "age": "1"}], "not in the store: '999'"),
        ([{"loan": "007", "age": "1"}] * 2, "'007' is repeated"),
        ([{"loan": "007", "aeg": "1"}], "Did you mean 'age'"),
        ([{"loan": "007", "age": "old"}], "'old'"),
        ([{"loan": "007", "amount": "1"}], "no column to correct"),
        ([{"loan": "007", "paid": "Yes"}], "'Yes' is new, but is like 'yes'"),
        ([{"loan": "007", "city": "OSLO"}], "'OSLO' is new, but is like 'Oslo'"),
        ([{"loan": "007", "city": "Olso"}], "'Olso' is new, but is like 'Oslo'"),
        ([{"loan": "007", "city": "n/a"}], "'n/a' is new"),
        ([{"loan": "007", "paid": "yse"}], "'yse' is new"),
        ([{"loan": "007", "age": "33", "income": ""}], "row 2, column 'income' has no value.*--blanks keep"),
        ([{"loan": "007", "income": "NA"}], "has no value, where the store has one"),
        ([{"loan": "007", "city": ""}], "has no value, where the store has one"),
        ([{"loan": "007", "city": "#REF!"}], "spreadsheet's error"),
        ([{"loan": "007", "income": "#N/A"}], "spreadsheet's error"),
        ([{"loan": "007", "paid": "1.5"}], "'1.5' is new"),
        ([{"loan": "007", "customer": "C-1"}], "'C-1' were erased"),
    ],
)
def test_a_bad_correction_is_named(rows, message, store, tmp_path):
    with pytest.raises(ju.InputError, match=message):
        store.correct(write(tmp_path / "fix.csv", rows))


def test_a_preview_and_a_repeated_request_change_nothing(store):
    before = files(store.folder)
    assert store.preview(subjects=["C-4"], ids=["020"]).ids == ["008", "009", "020"]
    assert store.forget(subjects=["C-1"], request_id="first") == store.log()[1]
    assert files(store.folder) == before


def test_a_subject_counts_as_erased_with_their_last_row(store):
    assert (store.erased(id="010").request_id, store.erased(subject="C-5")) == ("second", None)
    assert store.forget(ids=["011"]) == store.erased(subject="C-5")


@pytest.mark.parametrize("edit", [{"amount": "3.4e38"}, {"amount": "-1e25"}, {"allergy": "Peanut"}])
def test_one_persons_odd_value_leaves_no_mark(edit, tmp_path):
    rows = [row | {"allergy": "None" if at % 2 else ""} | (edit if at == 5 else {}) for at, row in enumerate(ROWS)]
    store, kept = fit(tmp_path / "all", rows, "ridge"), without(rows, ODD["customer"])
    store.forget(subjects=ODD["customer"])
    assert_alike(store, fit(tmp_path / "fresh", kept, "ridge"), kept)


def test_a_lost_or_restored_manifest_does_not_cost_the_ledger(store, served):
    store.forget(subjects=["C-7"])
    shutil.copytree(served.folder, store.folder, dirs_exist_ok=True)
    before = files(store.folder)
    assert "records requests that" in store.verify()[0]
    with pytest.raises(ju.StorageError, match="records requests that"):
        store.forget(subjects=["C-8"])
    assert files(store.folder) == before
    (store.folder / "manifest.json").unlink()
    with pytest.raises(ju.StorageError, match="records requests that"):
        fit(store.folder, ROWS)


def test_a_store_is_not_overwritten(store, tmp_path):
    before = files(store.folder)
    with pytest.raises(ju.StorageError, match="in use"):
        fit(store.folder, ROWS)
    with pytest.raises(ju.StorageError, match="deletion store"):
        ju.save(ju.Dataset([[1.0]]), store.folder)
    assert files(store.folder) == before


@pytest.mark.parametrize("model", ["logistic", "sisa"])
def test_adult(model, data_folder, tmp_path):
    names = "age work weight school years marriage job role race sex gain loss hours country income"
    lines = (data_folder / "adult" / "adult.data").read_text().strip().splitlines()
    rows = [
        dict(zip(names.split(), line.split(", "), strict=True)) | {"customer": f"P{at // 3}"}
        for at, line in enumerate(lines)
    ]
    # The only row from the Netherlands.
    (odd,) = [row for row in rows if row["country"] == "Holand-Netherlands"]
    odd |= {"gain": "987654321.125", "customer": ODD["customer"]}
    store, fresh = (
        ju.store.fit(
            write(tmp_path / f"{name}.csv", kept), tmp_path / name, target="income", subject="customer", model=model
        )
        for name, kept in {"all": rows, "fresh": without(rows, ODD["customer"])}.items()
    )
    store.forget(subjects=ODD["customer"])
    assert_alike(store, fresh, rows, bitwise=model == "sisa")
    assert np.mean(answers(store, rows).argmax(axis=1) == [row["income"] == ">50K" for row in rows]) > 0.84
    assert not found_in(store.folder, [odd["country"], odd["gain"], odd["customer"]])


def test_a_request_on_a_wide_table_inverts_no_hessian(tmp_path, monkeypatch):
    """That would take a time that is cubic in the columns."""
    x = np.random.default_rng(0).normal(size=(12, 600))
    table = {f"c{at}": column for at, column in enumerate(x.T)}
    store = ju.store.fit(table | {"y": x[:, 0] + 1}, tmp_path / "s", target="y", model="ridge")
    monkeypatch.setattr(Inverse, "at", lambda *_: pytest.fail("A Hessian was inverted."))
    store.forget(ids=[0])
    scaled = (x - x[1:].mean(axis=0)) / x[1:].std(axis=0)
    expected = Ridge().fit(scaled[1:], x[1:, 0] + 1).predict(scaled)
    np.testing.assert_allclose(store.predict(table).predicted, expected, atol=1e-10)
