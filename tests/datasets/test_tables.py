import sys

import numpy as np
import pytest

import jaxunlearn as ju
from jaxunlearn.datasets import tables
from jaxunlearn.datasets.columns import Spelling

pandas = pytest.importorskip("pandas")

PLAIN = "city,income,label\nKöln,1.5,yes\nNA,-20,no\n"


def read(tmp_path, content, **options):
    path = tmp_path / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return tables.read_table(path, target="label", **options)[0]


def column(*cells):
    return pandas.Series(cells, index=range(2, len(cells) + 2), name="c")


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace(",", ";"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", " , "),
        PLAIN.replace("\n", ",,\n") + ",,,,\n\n",
        "Export, May 2024, all, regions\n\n" + PLAIN,
        PLAIN.replace("Köln", '"Köln"').rstrip(),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    expected = {"city": ["Köln", "NA"], "income": ["1.5", "-20"], "label": ["yes", "no"]}
    assert read(tmp_path, content).to_dict("list") == expected


def test_rows_are_numbered_as_in_a_spreadsheet(tmp_path):
    assert read(tmp_path, "Title\na,label\n1,x\n\n2,y\n").index.tolist() == [3, 5]
    assert read(tmp_path, "\n1;x\n\n2;y\n", names=["a", "label"])["a"].to_dict() == {2: "1", 4: "2"}
    assert read(tmp_path, "1,x\n", names=["a", "label"])["a"].to_dict() == {1: "1"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAIN.encode("cp1252"), "Save it as UTF-8"),
        ("a,label\n1,2\n".encode("utf-16-le"), "Save it as UTF-8"),
        ("", "is empty"),
        ("a,label\n", "no rows"),
        (PLAIN.replace("label", "Label"), "Did you mean 'Label'"),
        (PLAIN.replace("1.5", "1,5"), "Expected 3 fields in line 2, saw 4"),
        (PLAIN + "Bonn,3\n", "row 4 has 2 of the 3 fields"),
        (PLAIN.replace("income", "city"), "'city' are repeated"),
        (PLAIN.replace("city", ""), "column 1 has values but no name"),
        (PLAIN.replace("NA", '"NA'), "quote that is not closed"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(tmp_path, content, message):
    with pytest.raises(ju.InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(("names", "message"), [(["a", "b", "label"], "looks like a header"), (["label", "b"], "2 n")])
def test_names_must_fit_the_file(tmp_path, names, message):
    with pytest.raises(ju.InputError, match=message):
        read(tmp_path, PLAIN, names=names)


def test_a_large_file_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MOST_BYTES", 10)
    with pytest.raises(ju.InputError, match="over the limit of 10"):
        read(tmp_path, b"\xff" * 11)


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ju.UnsupportedError, match=r"pip install .*[/\\].*\[tables\]"):
        read(tmp_path, PLAIN)


def test_spelling_settles_what_cells_mean():
    spelling = Spelling(missing=["?"], decimal=",")
    np.testing.assert_array_equal(spelling.feature(column("1,5", "?", "", "-2e3")), [1.5, np.nan, np.nan, -2000])
    assert Spelling(categorical=["c"]).feature(column("01", "1")).tolist() == ["01", "1"]
    assert Spelling().labels(column("<=50K", ">50K")).tolist() == ["<=50K", ">50K"]
    assert Spelling().labels(column("0.5", "2")).tolist() == [0.5, 2]
    assert Spelling().keys(column("7", "007")).tolist() == ["7", "007"]
    assert Spelling().keys(column("7", "9007199254740993")).tolist() == [7, 9007199254740993]
    assert Spelling(decimal=None).feature(column("1.234", "0.5")).tolist() == [1.234, 0.5]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (("1", "n/a"), r"Row 3, column 'c': 'n/a' is not a number.*data\.missing"),
        (("1,5", "2,5"), r'data\.decimal = ","'),
        (("$5", "$6"), "has digits"),
        (("01/02/2024", "03/02/2024"), "has digits"),
        (("12", "1.234"), "may group thousands"),
        (("Male", "male"), "'male' is spelt 'Male' in row 2"),
        (("1e999", "1"), "too large"),
    ],
)
def test_an_ambiguous_column_is_refused(cells, message):
    with pytest.raises(ju.InputError, match=message):
        Spelling(decimal=None).feature(column(*cells))


def test_a_missing_label_is_not_a_class():
    with pytest.raises(ju.InputError, match="Row 3, column 'c' has no value"):
        Spelling().labels(column("yes", ""))
