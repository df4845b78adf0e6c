import csv
import datetime
import io
import sys

import pytest
from hypothesis import given, settings, strategies as st

import jaxunlearn as ju
from jaxunlearn.tables import limits
from jaxunlearn.tables.cells import Spelling
from jaxunlearn.tables.headers import Names
from jaxunlearn.tables.reader import read_keys, read_table

pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
openpyxl = pytest.importorskip("openpyxl")
pandas = pytest.importorskip("pandas")

PLAIN = "city,income,label\nKöln,1.5,yes\nNA,-20,no\n"


def read(tmp_path, content, **options):
    path = tmp_path / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path, expect=["label"], spelling=Spelling(**options))


def column(*cells, **options):
    return read_table({"c": list(cells)}, expect=["c"], spelling=Spelling(**options))


def places(cells):
    return [cells.place(position) for position in range(len(cells))]


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace(",", ";"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", ";").replace(".", ",").replace("label", "LABEL"),
        PLAIN.replace("label", "label,").replace("no", "no,"),
        PLAIN.replace(",", " , "),
        PLAIN.replace("\n", ",,\n") + ",,,,\n\n",
        "Export, May 2024, all, regions\n\n" + PLAIN,
        PLAIN.replace("Köln", '"Köln"').rstrip(),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    expected = {"city": ["Köln", "NA"], "income": [1.5, -20], "label": ["yes", "no"]}
    cells = read(tmp_path, content)
    assert {name.lower(): cells.feature(name).to_pylist() for name in cells.names} == expected


def test_rows_are_numbered_as_in_a_spreadsheet(tmp_path):
    assert places(read(tmp_path, "Title\na,label\n1,x\n\n2,y\n \n3,z")) == ["row 3", "row 5", "row 7"]
    assert places(read(tmp_path, "\n1;x\n\n2;y\n", columns=["a", "label"])) == ["row 2", "row 4"]
    assert places(read(tmp_path, "1,x\n", columns=["a", "label"])) == ["row 1"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAIN.encode("cp1252"), "Save it as UTF-8"),
        ("a,label\n1,2\n".encode("utf-16-le"), "Save it as UTF-8"),
        ("", "is empty"),
        ("a,label\n", "no rows"),
        (PLAIN.replace("label", "lable"), "Did you mean 'lable'"),
        (PLAIN.replace("1.5", "1,5"), "line 2 has 4 fields, but the header has 3"),
        (PLAIN + "Bonn,3\n", "line 4 has 2 of the 3 fields"),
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
        read(tmp_path, PLAIN, columns=names)


def test_a_large_file_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MOST_BYTES", 10)
    with pytest.raises(ju.InputError, match="over the limit of 10"):
        read(tmp_path, b"\xff" * 11)


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ju.UnsupportedError, match=r"pip install .*[/\\].*\[tables\]"):
        read(tmp_path, PLAIN)


def workbook(path, **sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_spelling_settles_what_cells_mean():
    cells = column("1,5", "?", "n/A", "-2e3", "-999,0", "1.234", missing=["-999"], decimal=",")
    assert cells.feature("c").to_pylist() == [1.5, None, None, -2000, None, 1234]
    assert column("01", "1", categorical=["C"]).feature("c").to_pylist() == ["01", "1"]
    assert column("1", "1.0", "1,0", 1.0, "007").labels("c").to_pylist() == ["1", "1", "1", "1", "007"]
    assert column("TRUE", False).labels("c").to_pylist() == ["true", "false"]
    assert column(7.0, "007", 9007199254740).keys("c").to_pylist() == ["7", "007", "9007199254740"]
    assert column("1,234.5", "2,000").feature("c").to_pylist() == [1234.5, 2000]
    assert column("NA", "null").feature("c").type == pa.float64()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (("1", "few"), r"row 3, column 'c': 'few' is not a number.*under missing.*categorical"),
        (("1,5", "2.5"), "both decimal points .* and decimal commas"),
        (("$5", "$6"), "has digits"),
        (("01/02/2024", "03/02/2024"), "is ambiguous.*date_order"),
        (("12", "1.234"), "may group thousands"),
        (("Male", "male"), "'male' is spelt 'Male' in row 2"),
        (("1e999", "1"), "too large"),
    ],
)
def test_an_ambiguous_column_is_refused(tmp_path, cells, message):
    with pytest.raises(ju.InputError, match=message):
        read(tmp_path, "c;label\n" + "".join(f"{cell};x\n" for cell in cells)).feature("c")


def test_one_column_settles_the_decimal_mark_of_another(tmp_path):
    assert read(tmp_path, "c\tlabel\n1,234\t0,5\n").numbers("c").to_pylist() == [1.234]


@pytest.mark.parametrize(
    ("reader", "cell", "message"),
    [("labels", "", "has no value"), ("keys", "", "has no value"), ("keys", "x" * 257, "256"), ("keys", 1e17, "digit")],
)
def test_a_label_or_key_must_be_whole(reader, cell, message):
    with pytest.raises(ju.InputError, match=f"row 2, column 'c'.*{message}"):
        getattr(read_table({"c": ["a", cell], "d": [1, 2]}, expect=["c"]), reader)("c")


def test_names_match_in_any_case_unless_that_is_ambiguous():
    assert Names(["Age", "b"], "It").find(" AGE") == "Age"
    assert Names(["Age", "age"], "It").find("age") == "age"
    with pytest.raises(ju.InputError, match="ambiguous"):
        Names(["Age", "age"], "It").find("AGE")


def test_workbooks(tmp_path, monkeypatch):
    day = datetime.date(2024, 5, 1)
    path = workbook(tmp_path / "t.xlsx", May=[["label"], [1]], June=[[], ["Title"], ["label"], [day]], Notes=[["x"]])
    with pytest.raises(ju.InputError, match="2 sheets with a matching header: 'May', 'June'"):
        read_table(path, expect=["label"])
    with pytest.raises(ju.InputError, match="row 4, column 'label': '2024-05-01' is not a number"):
        read_table(path, expect=["label"], spelling=Spelling(sheet="june")).numbers("label")
    monkeypatch.setattr(limits, "MOST_WORKBOOK_BYTES", path.stat().st_size)
    with pytest.raises(ju.InputError, match="when unpacked"):
        read_table(path, expect=["label"])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('007\n\n"Lee, Ann"\nRoe, Bo', (None, ["007", "Lee, Ann", "Roe, Bo"], [])),
        ("ID\n7\n", ("id", ["7"], [])),
        ("C-1,,\nC-2;\n,,\nC-3\n", (None, ["C-1", "C-2", "C-3"], [])),
        (",who\n0,ann\n1,bo\n", ("who", ["ann", "bo"], [])),
        ("Requests of May\n\nid\n7\n", ("id", ["7"], ["Requests of May"])),
        ("Requests of May\nwhy;Who\nleft;bo\n", ("who", ["bo"], ["Requests of May"])),
    ],
)
def test_nobody_on_a_list_is_lost(tmp_path, content, expected):
    (tmp_path / "list").write_text(content)
    assert read_keys(tmp_path / "list", ["id", "who"]) == expected


def test_a_list_with_two_kinds_of_key_is_refused(tmp_path):
    with pytest.raises(ju.InputError, match="both 'id' and 'who'"):
        read_keys(workbook(tmp_path / "k.xlsx", A=[["id", "who"], [1, "ann"]]), ["id", "who"])


ROWS = st.lists(
    st.tuples(
        st.sampled_from(["007", "7", "a b", "1.0"]),
        # openpyxl writes 16 digits.
        st.none() | st.floats(-1e30, 1e30).map(lambda value: float(f"{value:.15g}")),
        st.none() | st.text('xö,; "\n|', max_size=5).map(lambda text: f"a{text}z"),
        st.sampled_from([0, 1.0, 2]),
    ),
    min_size=1,
    max_size=5,
)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(ROWS, st.sampled_from([",", ", ", ";", "; ", "\t", "|"]), st.sampled_from(["\n", "\r\n", "\n\n"]), st.booleans())
def test_a_table_reads_back_equal_however_it_is_written(tmp_path_factory, rows, separator, ending, dressed):
    def written(cell):
        if isinstance(cell, float):
            return repr(cell).replace(".", "," if ";" in separator else ".")
        text = io.StringIO()
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="").writerow([cell])
        return text.getvalue()

    folder, names = tmp_path_factory.mktemp("t"), ["id", "size", "city", "label"]
    columns = dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))
    lines = [["Sales of May"], [], [name.upper() for name in names], *rows] if dressed else [names, *rows]
    text = "\ufeff" * dressed + ending.join(separator.join(map(written, line)) for line in lines)
    (folder / "t.csv").write_bytes(text.encode())
    parquet.write_table(pa.table(columns), folder / "t.parquet")
    files = folder / "t.csv", folder / "t.parquet", workbook(folder / "t.xlsx", A=lines)
    for source in (*files, columns, pa.table(columns), pandas.DataFrame(columns)):
        cells = read_table(source, expect=["label"])
        assert cells.keys("id").to_pylist() == columns["id"]
        assert cells.feature("size").to_pylist() == columns["size"]
        assert cells.categories("city").to_pylist() == columns["city"]
        assert cells.labels("label").to_pylist() == [str(int(label)) for label in columns["label"]]
