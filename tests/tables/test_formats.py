"""What each format can hide, and the sizes that it can claim."""

import datetime
import decimal
import struct
import uuid
import zipfile

import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxunlearn as ju
from jaxunlearn.core.data.keys import folded, key_form
from jaxunlearn.tables import limits
from jaxunlearn.tables.arrow import all_folded, key_forms, strings
from jaxunlearn.tables.cells import Spelling
from jaxunlearn.tables.reader import read_keys, read_table

pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
openpyxl = pytest.importorskip("openpyxl")
pandas = pytest.importorskip("pandas")


def read(source, **options):
    return read_table(source, expect=["c"], spelling=Spelling(**options))


def in_parquet(tmp_path, values, **options):
    table = pa.table(values) if isinstance(values, pandas.DataFrame) else pa.table({"c": values})
    parquet.write_table(table, path := tmp_path / "t.parquet", **options)
    return path


def sheet(tmp_path, *cells, edit=lambda page: None):
    book = openpyxl.Workbook()
    for cell in ("c", *cells):
        book.active.append([cell])
    edit(book.active)
    book.save(path := tmp_path / "t.xlsx")
    return path


def zipped(path, parts):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return path


def rewritten(path, name, old, new):
    with zipfile.ZipFile(path) as archive:
        parts = {each: archive.read(each) for each in archive.namelist()}
    assert old in parts[name]
    return zipped(path, parts | {name: parts[name].replace(old, new)})


def ods(tmp_path, *rows):
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    content = (
        f'<office:document-content {spaces}><office:body><office:spreadsheet><table:table table:name="A">'
        f"{''.join(rows)}</table:table></office:spreadsheet></office:body></office:document-content>"
    )
    parts = {"mimetype": "application/vnd.oasis.opendocument.spreadsheet", "META-INF/manifest.xml": "<a/>"}
    return zipped(tmp_path / "t.ods", parts | {"content.xml": content})


def ods_row(text, attributes='office:value-type="string"', repeats=1, after=0):
    gap = f'<table:table-cell table:number-columns-repeated="{after}"/>' * bool(after)
    cell = f"<table:table-cell {attributes}>{text and f'<text:p>{text}</text:p>'}</table:table-cell>"
    return f'<table:table-row table:number-rows-repeated="{repeats}">{gap}{cell}</table:table-row>'


@pytest.mark.parametrize(
    ("cell", "message"), [("#REF!", "'#REF!' is a spreadsheet's error"), ("#N/A", "error"), ("=B1", "no saved result")]
)
def test_a_cell_with_no_value_does_not_drop_someone_from_a_list(cell, message, tmp_path):
    for cells in (["ann", cell, "bo"], ["ann", cell]):
        with pytest.raises(ju.InputError, match=f"row 3, column 'c'.*{message}"):
            read_keys(sheet(tmp_path, *cells), ["c"])


def test_a_formula_gives_its_saved_result_but_not_a_placeholder(tmp_path):
    def saved(result):
        return rewritten(sheet(tmp_path, 5, "=B1"), "xl/worksheets/sheet1.xml", b"<f>B1</f><v />", result)

    assert read_keys(saved(b"<f>B1</f><v>6</v>"), ["c"]).keys == ["5", "6"]
    with pytest.raises(ju.InputError, match="no saved result"):
        read_keys(saved(b"<f>B1</f><v>0</v>"), ["c"])


def test_an_error_is_missing_only_if_it_is_said_to_be(tmp_path):
    assert read(sheet(tmp_path, 1, "#N/A")).feature("c").to_pylist() == [1, None]
    for first in (1, "a"):
        path = sheet(tmp_path, first, "#DIV/0!")
        with pytest.raises(ju.InputError, match="spreadsheet's error"):
            read(path).feature("c")
        assert read(path, missing=["#DIV/0!"]).feature("c").to_pylist() == [first, None]


@pytest.mark.parametrize(
    "row",
    [
        ods_row("#REF!", 'table:formula="of:=B1" office:value-type="string" office:string-value=""'),
        ods_row("#DIV/0!", 'table:formula="of:=1/0" office:value-type="float" office:value="0"'),
        ods_row("", 'table:formula="of:=B1"'),
    ],
)
def test_an_opendocument_sheet_hides_no_error(row, tmp_path):
    with pytest.raises(ju.InputError, match=r"row 3.*(error|no saved result)"):
        read_keys(ods(tmp_path, ods_row("c"), ods_row("ann"), row), ["c"])


def test_a_binary_workbook_with_an_error_is_refused(tmp_path):
    theme = zipped(tmp_path / "theme", {"theme.xml": "<a/>"}).read_bytes()
    (old := tmp_path / "t.xls").write_bytes(struct.pack("<I5H2B", 0xE011CFD0, 0x205, 8, 2, 1, 15, 0x17, 1) + theme)
    records = struct.pack("<2BI", 0, 4, 2) + struct.pack("<2B2IB", 3, 9, 1, 0, 0x17)
    for path in (old, zipped(tmp_path / "t.xlsb", {"xl/worksheets/sheet1.bin": records})):
        with pytest.raises(ju.InputError, match="cell B3 of a sheet holds an error"):
            read(path)


def test_a_far_cell_with_nothing_in_it_costs_nothing(tmp_path, monkeypatch):
    def edit(page):
        page["AU1048576"], page["XFD1048575"].number_format = " ", "0.0"

    monkeypatch.setattr(limits, "MOST_WORKBOOK_CELLS", 3)
    far = ods_row("", "", repeats=10**6), ods_row(" ", after=1000)
    for path in (sheet(tmp_path, "a", "b", edit=edit), ods(tmp_path, *map(ods_row, "cab"), *far)):
        assert read_keys(path, ["c"]).keys == ["a", "b"]


def test_a_workbook_is_measured_and_not_believed(tmp_path, monkeypatch):
    path = sheet(tmp_path, 1, edit=lambda page: page.cell(1048576, 47, "x"))
    with pytest.raises(ju.InputError, match=r"empty cells, over the limit.*AU1048576"):
        read(rewritten(path, "xl/worksheets/sheet1.xml", b"A1:AU1048576", b"A1:A2"))
    with pytest.raises(ju.InputError, match="cells, over the limit"):
        read(ods(tmp_path, ods_row("c"), ods_row("a", repeats=10**9)))
    monkeypatch.setattr(limits, "MOST_WORKBOOK_BYTES", 200_000)
    with pytest.raises(ju.InputError, match="bytes when unpacked"):
        read(ods(tmp_path, ods_row("c"), ods_row("a" * 30_000, repeats=10)))


@pytest.mark.parametrize(("value", "style"), [(-1e20, "yyyy-mm-dd"), (-1e12, "yyyy-mm-dd"), (1e20, "[h]:mm:ss")])
def test_a_number_that_is_no_date_stays_a_number(value, style, tmp_path):
    path = sheet(tmp_path, 1, value, edit=lambda page: setattr(page["A3"], "number_format", style))
    assert read(path).numbers("c").to_pylist() == [1, value]


@pytest.mark.parametrize(
    "options", [{}, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}], ids=["dictionary", "prefixes"]
)
def test_a_repeated_string_counts_as_often_as_it_is_repeated(options, tmp_path, monkeypatch):
    path = in_parquet(tmp_path, ["x" * 1000] * 1000, **options)
    assert len(read(path)) == 1000
    monkeypatch.setattr(limits, "MOST_BYTES", 100_000)
    with pytest.raises(ju.InputError, match="bytes when unpacked, over the limit"):
        read(path)


def test_a_damaged_parquet_page_is_refused(tmp_path):
    path = in_parquet(tmp_path, ["ann", "bob"], compression="none", write_page_checksum=True, write_statistics=False)
    path.write_bytes(path.read_bytes().replace(b"bob", b"rob"))
    with pytest.raises(ju.InputError, match="checksum"):
        read(path)


def test_parquet_text_that_is_not_utf_8_is_refused(tmp_path):
    path = in_parquet(tmp_path, ["ann", "bob"], compression="none", write_statistics=False)
    path.write_bytes(path.read_bytes().replace(b"bob", b"b\xffb"))
    with pytest.raises(ju.InputError, match="cannot be read as Parquet"):
        read(path)


def test_a_column_of_lists_is_in_the_way_only_if_it_is_read(tmp_path):
    cells = read(in_parquet(tmp_path, pandas.DataFrame({"c": [1], "d": [[1, 2]], "e.f": ["x"]})))
    assert (cells.numbers("c").to_pylist(), cells.keys("e.f").to_pylist()) == ([1], ["x"])
    with pytest.raises(ju.InputError, match="'d' holds list"):
        cells.feature("d")


KEY = uuid.UUID(int=2**100 + 7)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([KEY], [str(KEY)]),
        ([decimal.Decimal("0E-10"), decimal.Decimal(70)], ["0", "70"]),
        ([2**53 + 1], ["9007199254740993"]),
        ([datetime.date(2024, 5, 1)], ["2024-05-01"]),
        (pandas.Categorical(["b", "b"], ["", "b"]), ["b", "b"]),
    ],
)
def test_keys_are_spelled_as_their_owners_know_them(values, expected, tmp_path):
    frame = pandas.DataFrame({"c": values})
    for source in (frame, {"c": values}, in_parquet(tmp_path, frame)):
        assert read(source).keys("c").to_pylist() == expected
    assert read({"c": [*values, "x"]}).keys("c").to_pylist() == [*expected, "x"]


@pytest.mark.parametrize(
    "values",
    [
        ["1.23450E+15"],
        ["1,2345E+15"],
        ["1234567890123456.0"],
        np.float32([16_777_217]),
        np.float16([2049]),
        [3.10],
        [np.float32(16_777_217), "x"],
    ],
)
def test_a_key_that_may_have_lost_digits_is_refused(values):
    with pytest.raises(ju.InputError, match="can lose digits"):
        read({"c": values}).keys("c")


def test_a_period_is_not_its_count_of_months(tmp_path):
    frame = pandas.DataFrame({"c": pandas.period_range("2024-01", periods=2, freq="M")})
    assert read(frame, categorical=["c"]).feature("c").to_pylist() == ["2024-01", "2024-02"]
    for source in (frame, frame.astype("category")):
        assert list(map(str, read(source).feature("c").to_pylist())) == ["2024-01-01 00:00:00", "2024-02-01 00:00:00"]
    for source in (pa.table(frame), in_parquet(tmp_path, frame)):
        with pytest.raises(ju.InputError, match=r"pandas\.period"):
            read(source).feature("c")


def test_an_index_that_parquet_keeps_as_metadata_is_a_column(tmp_path):
    frame = pandas.DataFrame({"d": ["a", "b"]}, pandas.RangeIndex(1, 3, name="c"))
    assert parquet.read_schema(path := in_parquet(tmp_path, frame)).names == ["d"]
    assert read(path).keys("c").to_pylist() == ["1", "2"]


def test_series_are_not_paired_against_their_labels():
    with pytest.raises(ju.InputError, match="different indexes"):
        read({"c": pandas.Series([1, 2]), "d": pandas.Series([2, 1], [1, 0])})


@pytest.mark.parametrize("cells", [["A11", "A12"], ["t26", "t3"], ["4WD", "2WD"], ["18-25", "65+"], ["SW1A 1AA", "N1"]])
def test_codes_are_categories(cells):
    assert read({"c": cells}).feature("c").to_pylist() == cells


@pytest.mark.parametrize(
    "cells",
    [
        ["5 kg", "6kg"],
        ["12%", "3,5 %"],
        ["1 234", "12 345"],
        ["USD 5", "USD 6"],
        ["May 3, 24"],
        [f"C-{n}" for n in range(30)],
    ],
)
def test_quantities_dates_and_ids_are_not(cells):
    with pytest.raises(ju.InputError, match=r"has digits|no year of four|is a code"):
        read({"c": cells}).feature("c")


def test_codes_that_look_like_numbers_stay_apart():
    cells = read({"c": ["3.1", "3.10", "250", "250.0", "4.5", "4.50"]}, categorical=["c"], missing=["4.5"])
    assert cells.feature("c").to_pylist() == ["3.1", "3.10", "250", "250.0", None, "4.50"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_an_encoding_is_taken_as_it_is_given(encoding, tmp_path):
    (path := tmp_path / "t.csv").write_text("c\nKöln\n", encoding=encoding)
    assert read(path, encoding=encoding).keys("c").to_pylist() == read_keys(path, ["c"], encoding).keys == ["Köln"]


@given(st.lists(st.text("aA ßǅİ\t\x1c\u00a0\u200b\u0308ｃ-\u2013\u22127.0", max_size=4) | st.just("7 .0")))
def test_a_column_is_folded_as_each_of_its_keys_is(keys):
    assert all_folded(strings(keys)).to_pylist() == list(map(folded, keys))
    assert key_forms(strings(keys)).to_pylist() == list(map(key_form, keys))
