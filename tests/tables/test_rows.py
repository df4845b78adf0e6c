"""Every line with a value is read, or is plainly a title, or is named in a refusal."""

import csv
import io

import pytest
from hypothesis import given, strategies as st

import jaxunlearn as ju
from jaxunlearn.tables.cells import Spelling
from jaxunlearn.tables.reader import read_grid, read_keys, read_table

pandas = pytest.importorskip("pandas")
pytest.importorskip("pyarrow")

HEADER = ["loan", "note", "age", "label"]
ROWS = [[str(at), f"note {'abc'[at % 3]}", str(20 + at), "yes" if at % 2 else "no"] for at in range(1, 61)]


def saved(tmp_path, lines, separator=","):
    (path := tmp_path / "t.csv").write_text("".join(f"{separator.join(line)}\n" for line in lines), encoding="utf-8")
    return path


def loans(path, **options):
    return read_table(path, expect=["label"], spelling=Spelling(**options)).keys("loan").to_pylist()


@pytest.mark.parametrize("separator", [",", ", ", "\t"])
@pytest.mark.parametrize("column", range(4))
@pytest.mark.parametrize("cells", [('"', '"'), ('"big', '5"')])
@pytest.mark.parametrize("text", [(), ("note", "label")])
def test_two_stray_quotes_do_not_swallow_the_rows_between_them(text, cells, column, separator, tmp_path):
    rows = [list(row) for row in ROWS]
    rows[4][column], rows[8][column] = cells
    with pytest.raises(ju.InputError, match="line 6 and one in line 10"):
        loans(saved(tmp_path, [HEADER, *rows], separator), text=text)


@pytest.mark.parametrize("names", [["note"], ["note", "label"], ["label", "note"], ["loan", "note", "label"]])
@pytest.mark.parametrize("note", ["sizes S,M\nprices 10,20", "1,000 items\n2,500 more", "Hi,\nred,green\nThanks,Bo"])
def test_a_text_of_several_lines_with_commas_is_one_value(note, names, tmp_path):
    frame = pandas.DataFrame(ROWS, columns=HEADER)[names]
    frame.loc[4, "note"] = note
    frame.to_csv(path := tmp_path / "t.csv", index=False)
    cells = read_table(path, expect=names, spelling=Spelling(text=("Note",)))
    assert cells.texts("note").to_pylist() == frame["note"].tolist()


@pytest.mark.parametrize("names", [["note", "label"], ["label", "note"], ["loan", "note"], ["loan", "note", "label"]])
def test_stray_quotes_in_two_neighbouring_texts_are_refused(names, tmp_path):
    rows = [[row[HEADER.index(name)] for name in names] for row in ROWS]
    rows[4][names.index("note")], rows[5][names.index("note")] = '"Too big', 'It is 5"'
    with pytest.raises(ju.InputError, match="line 6 and one in line 7"):
        read_table(saved(tmp_path, [names, *rows]), expect=names, spelling=Spelling(text=("note",)))


def test_stray_quotes_in_two_columns_or_around_a_short_row(tmp_path):
    for between, last in (([ROWS[1], ROWS[2]], ['"', "", "", ""]), ([ROWS[1], ["3", "x"]], ["4", '"', "", ""])):
        with pytest.raises(ju.InputError, match="line 2 and one in line 5"):
            loans(saved(tmp_path, [HEADER, ["1", '"', "21", "no"], *between, last, *ROWS[4:]]))


def test_stray_quotes_in_a_header_or_a_list(tmp_path):
    with pytest.raises(ju.InputError, match="line 1 and one in line 2"):
        loans(saved(tmp_path, [["loan", "label", '"size'], ["1", "a", '5"'], ["2", "b", "6"]]))
    with pytest.raises(ju.InputError, match="line 2 and one in line 4"):
        read_keys(saved(tmp_path, [["ann"], ['"bo'], ["cy"], ['di"']]), ["who"])


def test_an_address_of_several_lines_is_one_value(tmp_path):
    cells = read_table(
        saved(tmp_path, [["label", "home"], ["a", '"4 Elm Road\nLeeds, UK"'], ["b", "x"]]), expect=["label"]
    )
    assert cells.categories("home").to_pylist() == ["4 Elm Road\nLeeds, UK", "x"]
    assert cells.place(1) == "row 3"


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize("above", [ROWS[:15], [["7", "", "", ""]], [["7", "n/a", "", "no"]], [["x", "y", "z", "w"]]])
def test_rows_above_the_header_are_named(above, suffix, tmp_path):
    frame, path = pandas.DataFrame([*above, HEADER, *ROWS[15:40]]), tmp_path / f"t{suffix}"
    (frame.to_csv if suffix == ".csv" else frame.to_excel)(path, header=False, index=False)
    with pytest.raises(ju.InputError, match=f"header is in row {len(above) + 1}, but rows? 1.* above it may be data"):
        loans(path)


@pytest.mark.parametrize("content", ["ann\nwho\nbo\n", "C-1\nwho,why\nC-2,left\n", "bo;left\nwho,why\ncy,left\n"])
def test_a_name_above_the_header_of_a_list_is_named(content, tmp_path):
    with pytest.raises(ju.InputError, match="row 1 above it"):
        read_keys(saved(tmp_path, [[content]]), ["who"])


@pytest.mark.parametrize(
    "title", ["Loans,,,\n,,,", "# Exported: 2024-03-06\n# Source: CRM", "sep=,", "Exported by,Ann\n2024-05-01\n-----"]
)
def test_what_is_plainly_a_title_is_passed_over(title, tmp_path):
    assert loans(saved(tmp_path, [[title], HEADER, *ROWS[:3]])) == ["1", "2", "3"]


def test_rows_on_a_sheet_with_no_header_are_named(tmp_path):
    with pandas.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        pandas.DataFrame(ROWS[:3], columns=HEADER).to_excel(book, sheet_name="One", index=False)
        pandas.DataFrame(ROWS[3:]).to_excel(book, sheet_name="Two", index=False, header=False)
    with pytest.raises(ju.InputError, match=r"'Two'\) has no header, but its row 1"):
        loans(path)
    assert loans(path, sheet="One") == ["1", "2", "3"]


def test_a_row_of_units_or_totals_is_not_a_row(tmp_path):
    with pytest.raises(ju.InputError, match="row 2 holds units"):
        loans(saved(tmp_path, [HEADER, ["-", "", "(years)", "-"], *ROWS[:3]]))
    with pytest.raises(ju.InputError, match="row 5 holds totals"):
        loans(saved(tmp_path, [HEADER, *ROWS[:3], ["Total", "", "66", "2"]]))


@pytest.mark.parametrize("index", [None, [5, 3, 5], ["x", "y", "z"]])
@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_the_index_that_pandas_writes_is_not_data(index, suffix, tmp_path):
    frame, path = pandas.DataFrame(ROWS[:3], index, HEADER), tmp_path / f"t{suffix}"
    (frame.to_csv if suffix == ".csv" else frame.to_excel)(path)
    cells = read_table(path, expect=["label"])
    assert (cells.names, cells.index.to_pylist()) == (HEADER, list(map(str, frame.index)))


CELL = st.sampled_from(["", "7", "a b", 'say "x"', "p,q;r", "one\n\ntwo"])


@given(
    st.lists(st.tuples(CELL, CELL, st.integers(0, 3), st.sampled_from(["", "\n", " \n"])), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.integers(0, 2),
)
def test_each_row_keeps_its_cells_and_its_line_whatever_ends_it(tmp_path_factory, rows, separator, in_header):
    text, lines = io.StringIO(), []
    writer = csv.writer(text, delimiter=separator, lineterminator="\n")
    writer.writerow(["id", "a", "b", *[""] * in_header])
    for at, (a, b, trailing, gap) in enumerate(rows):
        lines.append(text.getvalue().count("\n") + 1)
        writer.writerow([at, a, b, *[""] * trailing])
        text.write(gap)
    grid = read_grid(saved(tmp_path_factory.mktemp("t"), [[text.getvalue()]]), expect=["id"], prose=True)
    found = [[column.cell(at) for column in grid.columns.values()] for at in range(len(grid.rows))]
    assert found == [[str(at), a, b] for at, (a, b, *_) in enumerate(rows)]
    assert grid.rows.tolist() == lines
