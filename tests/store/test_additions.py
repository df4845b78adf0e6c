"""After `add`, a store is the one that a fit of the whole table gives; or the request is refused."""

import json
import shutil
from pathlib import Path

import pandas
import pytest

import jaxunlearn as ju
from jaxunlearn.store.settings import Source
from tests.store.tables import ODD, assert_alike, customers, files, fit, found_in, stored, untrained, without, write

ROWS = customers()
NEW = [row | {"loan": f"new-{at}", "customer": f"N-{at // 2}"} for at, row in enumerate(customers(60, seed=1)[:4])]


def table(rows=NEW, **changes):
    """With some cells of the first row changed."""
    rows = [rows[0] | changes, *rows[1:]]
    return {name: [row.get(name, "") for row in rows] for name in rows[0]}


@pytest.mark.parametrize("model", ["logistic", "ridge", "sisa"])
def test_additions_give_the_store_of_the_whole_table(model, tmp_path):
    store, ridge = fit(tmp_path / "store", ROWS[:-4], model), model == "ridge"
    new = [NEW[0] | {"city": "Reykjavik", "age": "", "paid": "unsure"}, NEW[1] | {"customer": "C-7"}, *NEW[2:]]
    backwards = [dict(reversed(row.items())) for row in new[:2]]
    receipt = store.add(write(tmp_path / "new.csv", backwards), allow_new=not ridge)
    assert (receipt.action, receipt.rows, receipt.rows_left) == ("add", 2, 238)
    store.add(table(new[2:]))
    whole = fit(tmp_path / "whole", ROWS[:-4] + new, model)
    assert sorted(stored(store), key=str) == sorted(stored(whole), key=str)
    assert_alike(store, whole, ROWS + new, bitwise=model == "sisa")
    assert store.verify() == []


def test_added_rows_can_be_erased_without_a_trace(store):
    receipt = store.add(table(city="Reykjavik", income="1234.5678"), request_id="new")
    assert (sheet := store.record(receipt)).answer == "yes"
    assert sheet.asked == "Add 4 rows."
    assert found_in(store.folder, traces := ["Reykjavik", "1234.5678", "N-0", "new-0"]) == traces
    store.forget(subjects=["N-0"])
    assert found_in(store.folder, traces) == []
    assert store.verify(replay=True) == []


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (table(loan="new-1"), "row 2: the id 'new-1' is repeated"),
        (table(loan="020"), "1 of 4 ids are in the store already: '020'"),
        (table(loan=""), "'loan' has no value"),
        (table(customer=""), "'customer' has no value"),
        (table(paid=""), "'paid' has no value"),
        *(
            ({key: values for key, values in table().items() if key != name}, f"lacks the columns '{name}'")
            for name in ("loan", "customer", "paid", "city")
        ),
        (table(pet="cat"), "the columns 'pet', which the store was not fitted with.*--drop"),
        (table([NEW[0] | {"loan": f"n{at}", "city": f"Oslo{at}"} for at in range(2001)]), "2,001 different values"),
        (table(age="old"), "'old' is not a number"),
        (table(city="oslo"), "is like 'Oslo'.*--allow-new"),
        (table(paid="unsure"), "is new.*--allow-new"),
        (table(loan="010"), "ids '010', who were erased.*'second'.*--bring-back"),
        (table(loan="10"), "ids '10', who were erased"),
        *((table(customer=name), "who were erased.*'first'") for name in ("C-1", "c-1", "Ｃ \N{EN DASH} 1")),
    ],
)
def test_what_does_not_fit_is_refused_and_changes_nothing(served, given, message):
    before = files(served.folder)
    for call in (served.add, lambda rows: served.preview(additions=rows)):
        with pytest.raises(ju.InputError, match=message):
            call(given)
    assert files(served.folder) == before


@untrained()
def test_keys_that_were_saved_as_floats_are_the_stores_own(tmp_path):
    first = {"row": [1, 2, 3], "who": [7, 7, 8], "a": [0.5, 1.5, 2.5], "y": [0, 1, 1]}
    store = ju.store.fit(first, tmp_path / "store", target="y", id="row", subject="who")
    new = {"row": ["4.0", "5.0"], "who": ["7.0", "9.0"], "a": [1, 2], "y": [1, 0]}
    with pytest.raises(ju.RequestError, match="in the store already: '3'"):
        store.add(new | {"row": ["3.0", "4.0"]})
    receipt = store.add(new, request_id="floats")
    assert [(row["id"], row["subject"]) for row in stored(store)[3:]] == [("4", "7"), ("5", "9")]
    assert store.forget(subjects=[7]).rows == 3
    assert store.add(new, request_id="floats") == receipt


@untrained()
@pytest.mark.parametrize(("held", "given"), [("007", 7), ("007", "7.0"), ("7", "007")])
def test_rows_that_lost_or_gained_zeros_do_not_escape_their_owner(held, given, tmp_path):
    first = {"row": [held, "020", "021"], "who": [held, "070", "070"], "a": [0.5, 1.5, 2.5], "y": [0, 1, 0]}
    store = ju.store.fit(first, tmp_path / "store", target="y", id="row", subject="who")
    new, before = {"row": ["022"], "who": ["070"], "a": [1], "y": [1]}, files(store.folder)
    for column in ("row", "who"):
        with pytest.raises(ju.InputError, match=f"leading zeros from the store's '{held}'"):
            store.add(new | {column: [given]})
    with pytest.raises(ju.InputError, match="leading zeros"):
        store.correct({"row": ["020"], "who": [given]})
    assert files(store.folder) == before
    store.add(new | {"who": [given]}, allow_new=True)
    store.add(new | {"row": ["023"], "who": [given]})
    assert store.forget(subjects=[held]).rows == 1


@untrained()
def test_an_erasure_without_plain_forms_bars_a_number_that_lost_its_zeros(tmp_path, monkeypatch):
    first = {"who": ["007", "008", "110"], "a": [0.5, 1.5, 2.5], "y": [0, 1, 0]}
    store = ju.store.fit(first, tmp_path / "store", target="y", subject="who")
    monkeypatch.setattr("jaxunlearn.store.requests.returns.alike_hashes", lambda *_: [])
    store.forget(subjects=["007"])
    with pytest.raises(ju.RequestError, match="were erased"):
        store.add({"who": [7], "a": [1], "y": [1]})


@untrained()
def test_no_hash_of_a_correction_depends_on_a_revoked_column(store, tmp_path):
    store.forget(features=["city"])
    other, kept = ju.store.Store(shutil.copytree(store.folder, tmp_path / "other")), []
    for each, city in ((store, "Bonn"), (other, "Oslo")):
        each.correct({"loan": ["020"], "age": [30], "city": [city]}, request_id="fix")
        with pytest.raises(ju.RequestError, match="another request"):
            each.correct({"loan": ["020"], "age": [31], "city": [city]}, request_id="fix")
        kept.append(next(each.folder.rglob("retries.json")).read_text())
    assert kept[0] == kept[1]
    store.forget(ids=["020"])
    assert list(json.loads(next(store.folder.rglob("retries.json")).read_text())["fix"]) == ["names"]


def test_a_marker_is_no_new_class_among_numbers(tmp_path):
    store = ju.store.fit({"a": [1, 2, 3], "y": [0, 1, 1]}, tmp_path / "store", target="y")
    with pytest.raises(ju.InputError, match="'y' has no value"):
        store.add({"a": [1], "y": ["NA"]}, allow_new=True)
    store.add({"a": ["#N/A", "5"], "y": ["1.0", "2.0"]}, allow_new=True)
    assert [(row["feature:a"], row["target"]) for row in stored(store)[3:]] == [(None, "1"), (5, "2")]


def test_a_revoked_column_is_not_needed_and_never_stored(store, tmp_path):
    store.forget(features=["city"])
    store.add(table(NEW[:2], city="Reykjavik", pet="Reykjavik"), drop=["Pet"], request_id="with")
    with pytest.raises(ju.InputError, match="holds 'age'"):
        store.add(table(NEW[2:]), drop=["age"])
    store.add({name: values for name, values in table(NEW[2:]).items() if name not in ("city", "amount")})
    assert found_in(store.folder, ["Reykjavik"]) == []
    rows = [row for row in without(ROWS, "C-1") if row["loan"] != "010"] + NEW
    assert_alike(store, fit(tmp_path / "whole", rows, drop=["amount", "city"]), rows)


def test_text_dates_and_a_column_that_was_empty_are_read_as_a_fit_would(tmp_path):
    rows = [row | {"note": f"paid {row['paid']} at {row['age']}", "since": "", "day": "25/12/2020"} for row in ROWS]
    new = [NEW[0] | {"note": "quite unheard of", "since": "13/02/2021", "day": "03/04/2021"}]
    new += [NEW[1] | {"note": "", "since": "01/02/2021", "day": ""}]
    store, whole = (fit(tmp_path / str(len(each)), each, text=["note"]) for each in (rows, rows + new))
    for row in new:
        store.add(table([row]))
    assert sorted(stored(store), key=str) == sorted(stored(whole), key=str)
    assert_alike(store, whole, rows + new)


@pytest.mark.parametrize("spelling", ["Ann McDonald", "ann  MCDONALD"])
def test_someone_who_is_let_back_is_not_said_to_be_erased(store, spelling):
    store.add(table(NEW[:1], customer="Ann McDonald"))
    erasure = store.forget(subjects=["Ann McDonald", ODD["customer"]], request_id="both")
    with pytest.raises(ju.RequestError, match="Only add can bring"):
        store.correct({"loan": ["020"], "customer": [spelling]})
    back = store.add(table(NEW[1:2], customer=spelling), bring_back=True)
    assert "Ann" not in back.to_json()
    assert store.erased(subject="Ann McDonald") is None
    assert store.erased(subject=ODD["customer"]) == store.erased(id="new-0") == erasure
    answers = [store.record(erasure, subject=name).answer for name in (None, "Ann McDonald", ODD["customer"])]
    assert answers == ["no", "no", "yes"]
    with pytest.raises(ju.RequestError, match="has since brought back"):
        store.forget(subjects=["Ann McDonald", ODD["customer"]], request_id="both")
    # From now on she is a customer like any other.
    store.add(table(NEW[2:3], customer=spelling))
    store.correct({"loan": ["020"], "customer": [spelling]})
    again = store.forget(subjects=[spelling])
    assert store.erased(subject=spelling) == again
    assert store.record(again, subject=spelling).answer == "yes"
    with pytest.raises(ju.RequestError, match=again.request_id):
        store.add(table(NEW[3:], customer="Ann McDonald"))


def test_a_namesake_who_was_left_can_gain_rows(store):
    store.add(table(NEW[:1], customer="c-7"))
    erasure = store.forget(subjects=["C-7"], leave_similar=True)
    store.add(table(NEW[1:2], customer="c-7"))
    assert store.erased(subject="C-7") == erasure


def test_a_retry_never_adds_again(store, tmp_path):
    receipt = store.add(path := write(tmp_path / "new.csv", NEW), request_id="week")
    for _ in range(2):
        assert store.add(table(NEW[::-1]), request_id="week") == store.add(path, request_id="week") == receipt
        for other in (table(NEW[::-1], age="99"), table(NEW[1:])):
            with pytest.raises(ju.RequestError, match="an id of its own"):
                store.add(other, request_id="week")
        erasure = store.forget(subjects=["N-0"], request_id="erasure")
        assert "values" not in json.loads(next(store.folder.rglob("retries.json")).read_text())["week"]
    assert store.log()[-1] == store.erased(subject="N-0") == erasure


@untrained()
@pytest.mark.parametrize(("recorded", "numbers"), [(True, ["7", "8", "9"]), (False, ["5", "7", "8"])])
def test_rows_are_numbered_on_past_erased_ones(recorded, numbers, tmp_path):
    (path := tmp_path / "t.csv").write_text("a,y\n1.5,0\n2.5,1\n3.5,0\n4.5,1\n,\n,\n5.5,1\n")
    with pytest.MonkeyPatch.context() as patch:
        if not recorded:  # as in format 1
            patch.setattr("jaxunlearn.store.fitting.Source", lambda *fields: Source(*fields[:3]))
        store, new = ju.store.fit(path, tmp_path / "store", target="y"), {"a": [6.5, 7.5, 8.5], "y": [0, 1, 0]}
    store.forget(ids=[6])
    assert store.preview(additions=new).ids == numbers
    store.add(new)
    assert [row["id"] for row in stored(store)] == ["0", "1", "2", "3", *numbers]
    receipt = store.add(new, request_id="again")
    store.forget(ids=[int(numbers[-1]) + 3])
    assert store.add(new, request_id="again") == receipt
    assert store.preview(additions=new).ids[0] == str(int(numbers[-1]) + 4)


def test_an_addition_migrates_a_store_of_format_1(tmp_path):
    store = ju.store.Store(shutil.copytree(Path(__file__).parent / "format_1" / "logistic", tmp_path / "store"))
    receipts = store.log()
    with pytest.raises(ju.RequestError, match=r"who were erased.*'first'"):
        store.add(given := table(customer="c-1"))
    back = store.add(given, bring_back=True)
    assert (store.log(), store.erased(subject="C-1"), store.verify(replay=True)) == ([*receipts, back], None, [])


def test_an_erasure_without_plain_forms_bars_the_usual_spellings(store, monkeypatch):
    """As those of format 1 are."""
    monkeypatch.setattr("jaxunlearn.store.requests.returns.alike_hashes", lambda *_: [])
    erasure = store.forget(subjects=[ODD["customer"]])
    with pytest.raises(ju.RequestError, match="who were erased"):
        store.add(given := table(customer=ODD["customer"].upper()))
    store.add(given, bring_back=True)
    assert store.erased(subject=ODD["customer"]) is None
    assert store.record(erasure).answer == "no"


@untrained()
def test_an_id_is_doubted_once_added_rows_are_numbered_otherwise(tmp_path):
    frame = pandas.DataFrame({"a": [1.5, 2.5, 3.5, 4.5], "y": [0, 1, 0, 1], "loan_no": [5, 6, 7, 8]})
    indexed = ju.store.fit(frame[["a", "y"]], tmp_path / "indexed", target="y")
    indexed.add(frame[["a", "y"]].set_axis([2, 30, 31, 32]))
    dropped = ju.store.fit(frame, tmp_path / "dropped", target="y", drop=["loan_no"])
    dropped.add(frame[["a", "y"]])
    assert dropped.preview(ids=[2]).rows == 1
    for store, doubtful in ((indexed, 2), (dropped, 5)):
        with pytest.raises(ju.RequestError, match="could mean either"):
            store.forget(ids=[doubtful])
