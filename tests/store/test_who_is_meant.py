"""The rows that go are those that were meant, or the request is refused and nothing changes."""

import contextlib
import json
import shutil
import unicodedata
from pathlib import Path

import pandas
import pytest

import jaxunlearn as ju
from tests.store.tables import customers, files, fit, stored, untrained, write

LOANS = pandas.DataFrame({"age": [30 + at % 7 for at in range(40)], "paid": ["yes", "no"] * 20})
IDS = range(1, 41)


@pytest.fixture(autouse=True)
def rows_only():
    with untrained():
        yield


@contextlib.contextmanager
def refused(store, message):
    before = files(store.folder)
    with pytest.raises(ju.InputError, match=message):
        yield
    assert files(store.folder) == before


def saved(frame, path):
    (frame.to_csv if path.suffix == ".csv" else frame.to_parquet)(path)
    return path


@pytest.mark.parametrize(
    ("frame", "name", "options"),
    [
        (LOANS.assign(loan_id=IDS), None, {}),
        (LOANS.assign(loan=IDS), None, {"drop": ["loan"]}),
        (LOANS.assign(loan=[f"{at:03}" for at in IDS]), None, {"categorical": ["loan"]}),
        (LOANS.assign(loan=IDS), None, {"subject": "loan"}),
        (LOANS.assign(ID=["x", "y"] * 20), None, {"drop": ["id"]}),
        (LOANS.sample(frac=1, random_state=0), None, {}),
        (LOANS.sample(frac=1, random_state=0), "t.csv", {}),
        (LOANS.sample(frac=1, random_state=0), "t.parquet", {}),
        (LOANS.set_axis(IDS), "t.parquet", {}),
        (LOANS.set_axis(IDS).rename_axis("loan"), "t.parquet", {}),
    ],
)
def test_an_id_that_could_mean_two_rows_is_refused(frame, name, options, tmp_path):
    store = ju.store.fit(saved(frame, tmp_path / name) if name else frame, tmp_path / "s", target="paid", **options)
    with refused(store, "could mean either"):
        store.forget(ids=[7], skip_unknown=True)
    with refused(store, "could mean either"):
        store.correct({"id": [7], "age": [1]})
    assert store.preview(ids=[7], row_numbers=True).ids == ["7"]


def test_an_id_stays_doubtful_once_its_row_or_its_column_has_gone(tmp_path):
    store = ju.store.fit(LOANS.assign(loan=IDS), tmp_path / "s", target="paid")
    store.forget(ids=[0])
    with refused(store, "could mean either"):
        store.forget(ids=[1])
    store.forget(features=["loan"])
    with refused(store, "could mean either"):
        store.forget(ids=[7])


def test_row_numbers_that_can_mean_nothing_else_are_served(tmp_path):
    frame = LOANS.assign(row=range(40), loan=range(1001, 1041))
    frame.loc[3] = None
    store = ju.store.fit(saved(frame, tmp_path / "t.csv"), tmp_path / "s", target="paid")
    store.forget(ids=[7])
    assert set(range(40)) - {row["feature:row"] for row in stored(store)} == {3, 7}
    for name, message in ((1007, "could mean either"), ("L-7", "its ids are row numbers")):
        with refused(store, message):
            store.forget(ids=[name], skip_unknown=True)


def test_a_bare_name_that_is_an_id_too_is_refused(tmp_path):
    frame = LOANS.assign(loan=IDS, who=[f"{at // 2}" if at < 30 else f"P{at}" for at in IDS])
    store, path = ju.store.fit(frame, tmp_path / "s", target="paid", id="loan", subject="who"), tmp_path / "list"
    for content in ("7\n", "P31\n35\n"):
        path.write_text(content)
        with refused(store, "could be ids as well as subjects.*Put 'who' or 'loan' on its first line"):
            store.forget(from_file=path, skip_unknown=True)
    for content, ids in (("who\n7\n", ["14", "15"]), ("loan\n7\n", ["7"]), ("P31\n", ["31"])):
        path.write_text(content)
        assert store.preview(from_file=path).ids == ids


@pytest.mark.parametrize("twin", ["C-7", "c-7\u200b", "ｃ-7", "c - 7", "c\N{EN DASH}7"])
def test_someone_spelt_alike_is_named_too_or_left_on_purpose(twin, tmp_path):
    frame = LOANS.assign(who=["c-7", "c-7 ", twin, *(f"c-{at}" for at in range(10, 47))])
    store = ju.store.fit(frame, tmp_path / "s", target="paid", subject="who")
    with refused(store, "spelt like those named.*--leave-similar"):
        store.forget(subjects=["c-7"])
    assert store.erased(subject="c-7") is None
    assert store.preview(subjects=["c-7", twin]).ids == store.preview(subjects=["c-7"], ids=[2]).ids == ["0", "1", "2"]
    assert store.forget(subjects=["c-7"], leave_similar=True).rows == 2


def test_a_whole_number_is_the_same_with_a_point_unless_the_store_has_both(tmp_path):
    store = ju.store.fit(LOANS.assign(who=["7", "7.0", "8.0", *"a" * 37]), tmp_path / "s", target="paid", subject="who")
    assert store.forget(subjects=[8]) == store.erased(subject=8)
    with refused(store, "also has the subjects '7.0'"):
        store.forget(subjects=[7])
    store.forget(subjects=[7], leave_similar=True)
    with refused(store, "erased by the requests"):
        store.forget(subjects=[7], leave_similar=True)


def test_another_sheet_of_a_list_may_hold_notes_but_no_names(store, tmp_path):
    def listed(note):
        with pandas.ExcelWriter(path := tmp_path / "list.xlsx") as book:
            pandas.DataFrame({"customer": ["C-4"]}).to_excel(book, sheet_name="May", index=False)
            pandas.DataFrame([["Read me"]] * 60 + [[note]]).to_excel(book, sheet_name="Notes", index=False)
        return path

    assert store.preview(from_file=listed("By Ann")).ids == ["008", "009"]
    with refused(store, "'C-7' above its header or on another sheet"):
        store.forget(from_file=listed("C-7"))


def test_an_accent_is_the_same_in_either_unicode_form(tmp_path):
    frame = LOANS.assign(who=[unicodedata.normalize("NFD", "Zoë"), *"abc" * 13])
    store = ju.store.fit(frame, tmp_path / "s", target="paid", subject="who")
    assert store.forget(subjects="Zoë") == store.erased(subject="Zoë")
    assert len(stored(store)) == 39


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("c-7\n", "also has the subjects 'C-7'"),
        ("C-7,asked\n", "may stand for 'C-7'"),
        ("loan\n7\n", "may stand for '007'"),
        ("Zebulon-Quist\ncustomer,why\nC-7,asked\n", "'Zebulon-Quist' above its header"),
        ("1.23450E+15\n", "lose digits"),
    ],
)
def test_nobody_is_skipped_who_may_have_been_meant(content, message, store, tmp_path):
    (tmp_path / "list").write_text(content)
    with refused(store, message):
        store.forget(from_file=tmp_path / "list", skip_unknown=True)


@pytest.mark.parametrize(("name", "model"), [("loan", "logistic"), ("loan", "sisa"), ("loan_id", "ridge")])
def test_an_id_is_no_target(name, model, tmp_path):
    with pytest.raises(ju.InputError, match="40 different values in 40 rows, as an id would"):
        ju.store.fit(LOANS.assign(**{name: IDS}), tmp_path / "s", target=name, model=model)


@pytest.fixture(params=["recorded", "format 1"])
def served_first(request, store, tmp_path):
    """A store whose request "first" erased the subject C-1."""
    if request.param == "recorded":
        return store
    return ju.store.Store(shutil.copytree(Path(__file__).parent / "format_1" / "logistic", tmp_path / "old"))


def test_only_the_same_request_is_a_retry(served_first):
    store = served_first
    both = store.forget(subjects=["C-3", "C-4"], request_id="both")
    for other in (
        {"subjects": ["C-2"]},
        {"subjects": ["C-1", "C-2"]},
        {"subjects": ["C-3"]},
        {"features": ["age"]},
        {},
    ):
        for skip_unknown in (False, True):
            with refused(store, "'first' was served at"):
                store.forget(**other, request_id="first", skip_unknown=skip_unknown)
    with refused(store, "'first' was served at"):
        store.correct({"loan": ["020"], "age": [1]}, request_id="first")
    with refused(store, "'both' was served at"):
        store.forget(subjects=["C-3"], request_id="both")
    assert store.forget(subjects="C-1", request_id="first") == store.log()[1]
    assert store.forget(subjects=["C-4", "C-3"], request_id="both") == both == store.log()[-1]


def test_a_retried_correction_undoes_nothing_and_leaves_no_way_to_confirm_an_erased_value(store, tmp_path):
    fix, other = ({"loan": ["020", "021"], "age": ages} for ages in ([31, 32], [31, 33]))
    receipt = store.correct(fix, request_id="fix")
    for _ in range(2):
        assert (
            store.correct(
                write(tmp_path / "f.csv", [{"AGE": 32, "loan": "021"}, {"AGE": 31, "loan": "020"}]), request_id="fix"
            )
            == receipt
        )
        with refused(store, "'fix' was served at"):
            store.correct(other, request_id="fix")
        store.forget(ids=["020"], skip_unknown=True)
    kept = next(store.folder.rglob("retries.json")).read_text()
    assert list(json.loads(kept)["fix"]) == ["names"]
    first = store.correct({"loan": ["022"], "age": [41]}, request_id="one")
    store.correct({"loan": ["022"], "age": [42]})
    assert store.correct({"loan": ["022"], "age": [41]}, request_id="one") == first
    assert [row["feature:age"] for row in stored(store) if row["id"] == "022"] == [42]


def test_a_list_that_changed_is_another_request_and_one_that_is_gone_is_the_same(tmp_path):
    store = fit(tmp_path / "s", customers(60))
    (path := tmp_path / "list").write_text("C-3\n")
    receipt = store.forget(from_file=path, request_id="week")
    path.write_text("C-4\n")
    with refused(store, "was another request"):
        store.forget(from_file=path, request_id="week")
    path.unlink()
    assert store.forget(from_file=path, request_id="week") == receipt
    with refused(store, "Cannot read"):
        store.forget(from_file=tmp_path / "other", request_id="week")
