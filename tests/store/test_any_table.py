"""Over tables, formats and spellings: exactly the named rows or cells change, or the call is refused and none does."""

import csv

import pandas
import pytest
from hypothesis import event, given, strategies as st

import jaxunlearn as ju
from tests.store.tables import files, stored, untrained

FORMATS = st.sampled_from(["frame", "csv", "german", "tsv", "utf-16", "indexed", "xlsx", "parquet"])
# The names in a group are spelt alike, and those of different groups are not.
GROUPS = [["c-7", "C-7", "c-7\u200b"], ["7"], ["007"], ["2"], ["Lee, Ann", "lee,  ann"], ["Zoë"], ['Bo "B"'], ["NA"]]
WHO = st.sampled_from([name for group in GROUPS for name in group])
INCOME = st.sampled_from([None, 4.5, 4500.0, 4900.5, 1.125, -20.0])
CITY = st.sampled_from([None, "Köln", "a;b,c", "two\nlines"])
CODE = st.sampled_from(["3.1", "3.10", "A11"])
ROWS = st.lists(
    st.fixed_dictionaries({"who": WHO, "income": INCOME, "city": CITY, "code": CODE}), min_size=2, max_size=7
)
# Nobody names these, so that something is always left to train on.
BYSTANDERS = [{"who": "rest", "income": 0.25, "city": "Köln", "code": "A11"}] * 2


@pytest.fixture(scope="module", autouse=True)
def rows_only():
    with untrained():
        yield


def saved(stem, rows, form, *, dressed, header=True):
    """The table in that format, and the keywords that it needs."""
    frame = pandas.DataFrame(rows)
    if dressed:
        frame = frame[frame.columns[::-1]].rename(columns=str.upper)
    if form == "frame":
        return frame, {}
    path = stem.with_suffix(f".{form}" if form in ("xlsx", "parquet", "tsv") else ".csv")
    if form == "parquet":
        frame.to_parquet(path)
    elif form == "xlsx":
        frame.to_excel(path, index=False, header=header, startrow=2 * dressed)
    else:
        separator, encoding = {"german": ";", "tsv": "\t"}.get(form, ","), "utf-16" if form == "utf-16" else "utf-8-sig"
        options = {"decimal": "," if form == "german" else ".", "index": form == "indexed" and header, "header": header}
        text = frame.to_csv(sep=separator, quoting=csv.QUOTE_MINIMAL, **options)
        titled = dressed and header and len(frame.columns) > 1
        path.write_text("Export of May\n\n" * titled + text, encoding=encoding, newline="\r\n" if dressed else "\n")
    return path, {"encoding": "utf-16"} if form == "utf-16" else {}


def as_stored(rows):
    names = {"loan": "id", "who": "subject", "paid": "target"}
    return [{names.get(name, f"feature:{name}"): value for name, value in row.items()} for row in rows]


def lowered(store):
    return [{name.lower(): value for name, value in row.items()} for row in stored(store)]


def fitted(folder, rows, data):
    rows = [row | {"loan": str(at + 1), "paid": ["no", "yes"][at % 2]} for at, row in enumerate(rows + BYSTANDERS)]
    table, options = saved(folder / "table", rows, data.draw(FORMATS), dressed=data.draw(st.booleans()))
    store = ju.store.fit(table, folder / "s", target="paid", id="loan", subject="who", categorical=["code"], **options)
    assert lowered(store) == as_stored(rows)
    return store, rows


@given(ROWS, st.data())
def test_the_rows_that_go_are_those_named(tmp_path_factory, rows, data):
    store, rows = fitted(folder := tmp_path_factory.mktemp("any"), rows, data)
    column = data.draw(st.sampled_from(["who", "loan"]))
    names = data.draw(st.lists(st.sampled_from([row[column] for row in rows[:-2]]), min_size=1, max_size=3))
    form, leave = data.draw(FORMATS), data.draw(st.booleans())
    bare = column == "who" and form not in ("frame", "parquet") and data.draw(st.booleans())
    path, options = saved(folder / "list", {column: names}, form, dressed=data.draw(st.booleans()), header=not bare)
    request = {{"who": "subjects", "loan": "ids"}[column]: names} if form == "frame" else {"from_file": path}

    left = [row for row in rows if row[column] not in names]
    alike = {each for group in GROUPS if set(group) & set(names) for each in group}
    has_twin = column == "who" and not leave and any(row["who"] in alike for row in left)
    is_id_too = bare and any(
        row["loan"] in names and [row] != [each for each in rows if each["who"] == row["loan"]] for row in rows
    )
    before = files(store.folder)
    event(f"refused: {has_twin or is_id_too}")
    if has_twin or is_id_too:
        with pytest.raises(ju.RequestError, match=r"spelt like|ids as well as subjects"):
            store.forget(**request, **options, leave_similar=leave)
        assert files(store.folder) == before
    else:
        store.forget(**request, **options, leave_similar=leave)
        assert lowered(store) == as_stored(left)


@given(ROWS, st.data())
def test_the_cells_that_change_are_those_given(tmp_path_factory, rows, data):
    store, rows = fitted(folder := tmp_path_factory.mktemp("any"), rows, data)
    columns = {"income": INCOME, "city": CITY, "code": CODE}
    cells = st.fixed_dictionaries(
        {name: columns[name] for name in data.draw(st.sets(st.sampled_from(list(columns)), min_size=1).map(sorted))}
    )
    fixes = data.draw(st.dictionaries(st.sampled_from([row["loan"] for row in rows[:-2]]), cells, min_size=1))
    given = [{"loan": loan} | each for loan, each in fixes.items()]
    table, options = saved(folder / "fix", given, data.draw(FORMATS), dressed=data.draw(st.booleans()))
    blanks, before = data.draw(st.sampled_from([None, "keep", "erase"])), files(store.folder)
    try:
        store.correct(table, blanks=blanks, allow_new=data.draw(st.booleans()), **options)
    except ju.InputError as error:
        event("refused")
        cause = str(error)
    else:
        cause = None
    if cause is not None:
        assert files(store.folder) == before
        assert any(words in cause for words in ("where the store has one", "is new, but is like '3.1", "is ambiguous"))
        return
    # With no word on blanks, a blank over a value has been refused, so any that is left changes nothing.
    taken = {
        loan: {name: value for name, value in each.items() if value is not None or blanks == "erase"}
        for loan, each in fixes.items()
    }
    assert lowered(store) == as_stored([row | taken.get(row["loan"], {}) for row in rows])
