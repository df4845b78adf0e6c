"""A later table is read as the fitted one was, and changes only the cells that it gives."""

import numpy as np
import pandas
import pytest

import jaxunlearn as ju
from tests.store.tables import stored

CODES = ["3.1", "3.10", "7", "007x"]
TABLE = "loan;tier;code;income;paid\n" + "".join(
    f"{at};{['gold', 'iron'][at % 2]};{CODES[at % 4]};{at % 7 + 1}.900,50;{int(at % 4 < 1 or at % 7 > 4)}\n"
    for at in range(1, 41)
)
ROW = {"tier": "gold", "code": "7", "income": 4500}


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    (path := tmp_path_factory.mktemp("later") / "t.csv").write_text(TABLE)
    return ju.store.fit(path, path.with_name("s"), target="paid", id="loan", categorical=["code"])


def chance(store, table=None, **cells):
    return store.predict(table or {name: [value] for name, value in (ROW | cells).items()}).probabilities[0, 1]


def test_a_number_is_not_read_with_another_decimal_mark(fitted, tmp_path):
    (path := tmp_path / "t.csv").write_text("tier;code;income\ngold;7;4.500\n")
    assert chance(fitted, path) == chance(fitted) == chance(fitted, income="4500.0") != chance(fitted, income=4.5)
    with pytest.raises(ju.InputError, match=r"'4\.500' is ambiguous"):
        chance(fitted, income="4.500")
    with pytest.raises(ju.InputError, match=r"'4\.500' is ambiguous"):
        fitted.correct({"loan": [1], "income": ["4.500"]})


def test_a_category_is_found_however_it_is_spelt_and_codes_stay_apart(fitted):
    assert chance(fitted, tier="Gold") == chance(fitted, tier="ｇold") == chance(fitted) != chance(fitted, tier="")
    assert chance(fitted, code=7.0) == chance(fitted, code="7.0") == chance(fitted) != chance(fitted, code="")
    assert chance(fitted, code="3.1") != chance(fitted, code="3.10") == chance(fitted, code="3,10")
    for code in (3.1, "3.100", "007"):
        with pytest.raises(ju.InputError, match="could mean"):
            chance(fitted, code=code)


def test_a_store_that_spelt_codes_by_value_still_finds_them(tmp_path):
    table = {"code": ["3.1", "4.5", "007"] * 6, "x": range(18), "y": list("aab") * 6}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxunlearn.store.fitting.Source", lambda *_: None)
        store = ju.store.fit(table, tmp_path / "s", target="y", categorical=["code"])
    assert store.predict({"code": ["3.10", "4,50", "007"], "x": [1] * 3}).unseen == {}
    store.correct({"id": [0, 1], "code": ["4.50", "9.20"]}, row_numbers=True)
    assert [row["feature:code"] for row in stored(store)[:2]] == ["4.5", "9.2"]
    with pytest.raises(ju.InputError, match="ambiguous"):  # nothing says which mark its table had
        store.predict({"code": ["3.1"], "x": ["4.500"]})


def test_every_answer_carries_its_rows_id(tmp_path):
    store = ju.store.fit({"age": range(20, 60), "y": [at > 20 for at in range(40)]}, tmp_path / "s", target="y")
    expected = store.predict({"age": [25, 39.5, 58]}).probabilities
    frame = pandas.DataFrame({"age": [25, None, 58]})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    (tmp_path / "b.csv").write_text("age\n25\n\n58\n\n")
    (tmp_path / "c.csv").write_text("age,x\n25,a\n\n,\n58,b\n,\n")
    (shuffled := frame.set_axis([7, 3, 5])).to_csv(tmp_path / "d.csv")
    cases = [
        ({"age": [25, None, 58]}, "012"),
        (shuffled, "735"),
        (shuffled.rename_axis("who"), "735"),
        (tmp_path / "d.csv", "735"),
    ]
    for table, ids in [*cases, *((tmp_path / name, "012") for name in ("a.csv", "a.xlsx", "b.csv", "c.csv"))]:
        found = store.predict(table)
        assert found.ids == list(ids)
        np.testing.assert_allclose(found.probabilities, expected)


def test_one_column_does_not_stand_for_two(tmp_path):
    store = ju.store.fit({"a": [1, 2, 3], "A": [5, 1, 2], "y": [0, 1, 0]}, tmp_path / "s", target="y")
    with pytest.raises(ju.InputError, match="several of the store's columns"):
        store.predict({"a": [1]})


@pytest.mark.parametrize("blanks", ["keep", "erase"])
def test_a_blank_does_what_the_call_says(blanks, store):
    before = stored(store)
    store.correct({"loan": ["007", "009"], "age": [33, 34], "income": [None, None]}, blanks=blanks)
    changes = {"007": {"feature:age": 33} | ({"feature:income": None} if blanks == "erase" else {})}
    assert stored(store) == [row | (changes | {"009": {"feature:age": 34}}).get(row["id"], {}) for row in before]


def test_a_new_class_is_taken_only_on_purpose_and_in_one_spelling(store):
    with pytest.raises(ju.InputError, match="spells 'Yes' in 'paid' as 'yes'"):
        store.correct({"loan": ["007"], "paid": ["Yes"]}, allow_new=True)
    with pytest.raises(ju.InputError, match="'paid' has no value"):
        store.correct({"loan": ["007"], "paid": [None]}, blanks="erase")
    store.correct({"loan": ["007"], "paid": ["late"]}, allow_new=True)
    assert store.predict({"city": ["Bonn"], "age": [1], "income": [1]}).classes == ("late", "no", "yes")
