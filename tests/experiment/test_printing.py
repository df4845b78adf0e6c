import pytest

from jaxunlearn.core.printing import escape_formula, in_ascii, table


def test_a_table_keeps_text_as_text():
    printed = table({"id": ["007", "a\n\x1b[2Jé"], "score": ["1.50", "1e3"]}, left=["id"])
    assert printed.splitlines() == [
        "id             score",
        "-----------  -------",
        "007             1.50",
        "a\\n\\x1b[2Jé      1e3",
    ]
    assert in_ascii("é\n~") == "\\xe9\\n~"


@pytest.mark.parametrize("cell", ["=1", " +a", "-1+1", "@a", "＝1", "\ta"])
def test_a_formula_is_escaped(cell):
    assert escape_formula(cell) == f"'{cell}"


def test_signed_numbers_and_words_are_no_formulas():
    assert [escape_formula(cell) for cell in ("-1.5", "+2", "a=1", "")] == ["-1.5", "+2", "a=1", ""]
