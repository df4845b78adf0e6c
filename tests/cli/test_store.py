import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from jaxunlearn.cli import main
from jaxunlearn.curvature.convex.solver import Minimum
from tests.store.tables import customers, files, write

ROWS = customers(120)
FIT = ["--target", "paid", "--id", "loan", "--subject", "customer", "--drop", "amount"]


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        found, output = main(list(map(str, arguments))), capsys.readouterr()
        assert found == status, output.err
        return output

    return run


@pytest.fixture
def table(tmp_path):
    return write(tmp_path / "table.csv", ROWS)


@pytest.fixture
def store(run, table, tmp_path):
    run("fit", table, "--store", tmp_path / "store", *FIT)
    return tmp_path / "store"


def parsed(output):
    return list(csv.DictReader(io.StringIO(output.out)))


def test_rows_are_added_unless_they_were_erased(run, store, tmp_path):
    run("forget", store, "--subjects", "C-3")
    new, before = write(tmp_path / "new.csv", [customers()[6] | {"loan": "new"}]), files(store)
    assert "--bring-back" in run("add", store, new, status=2).err
    assert "Rows left: 119" in run("add", store, new, "--bring-back", "--dry-run").out
    assert files(store) == before
    for _ in range(2):
        assert "R  add: rows 1, left 119" in run("add", store, new, "--bring-back", "--request-id", "R").out
    assert "added it again" in run("log", store, "--subject", "C-3", status=1).err
    assert ["returned" in each for each in json.loads(run("log", store, "--json").out)] == [False, False, True]
    assert "added again" in run("record", store, "1", status=1).out


def test_a_week_of_requests(run, store, table, tmp_path):
    before = files(store)
    assert "Rows hit: 2, with the ids '006', '007'" in run("forget", store, "--subjects", "C-3", "--dry-run").out
    assert files(store) == before
    (people := tmp_path / "people.txt").write_text("C-3\r\n\r\nC-4\r\n")
    run("forget", store, "--from-file", people, "--request-id", "week 1")
    people.unlink()
    before = files(store)
    assert "Nothing was changed" in run("forget", store, "--from-file", people, "--request-id", "week 1").err
    assert files(store) == before
    run("forget", store, "--from-file", write(tmp_path / "loans.csv", [{"LOAN": "020", "why": "asked"}]))
    run("forget", store, "--ids", "021", "--ids", "022")
    run("correct", store, write(tmp_path / "fix.csv", [{"loan": "030", "age": "31"}]))
    assert [each["rows_left"] for each in json.loads(run("log", store, "--json").out)] == [120, 116, 115, 113, 113]
    assert json.loads(run("log", store, "--subject", "C-4", "--json").out)["request_id"] == "week 1"
    run("log", store, "--subject", "C-5", status=1)
    assert "a refit gives the same model" in run("verify", store, "--replay").out
    first = parsed(run("predict", store, table))[0]
    assert list(first) == ["id", "prediction", "probability_no", "probability_yes"]
    assert first["id"] == "000"
    assert float(first[f"probability_{first['prediction']}"]) > 0.5


def test_exit_statuses(run, store, tmp_path):
    assert "'nobody'" in run("forget", store, "--subjects", "nobody", status=2).err
    assert "--subjects" in run("forget", store, status=2).err
    assert "too long" in run("log", tmp_path / ("x" * 300), status=2).err
    assert "no store" in run("verify", tmp_path / "elsewhere", status=2).err
    assert "'income'" in run("predict", store, write(tmp_path / "a.csv", [{"age": "1", "city": "Bonn"}]), status=2).err
    (weights,) = store.glob("parts/*.npy")
    weights.write_bytes(weights.read_bytes()[:-1] + bytes([weights.read_bytes()[-1] ^ 1]))
    assert str(weights) in run("verify", store, status=1).err


def test_what_is_doubtful_is_refused_until_a_flag_settles_it(run, store, tmp_path):
    (fix := tmp_path / "fix.csv").write_text("loan,age,income,city\n001,33,,Köln\n", encoding="cp1252")
    assert "set encoding" in run("correct", store, fix, status=2).err
    assert "--blanks keep" in run("correct", store, fix, "--encoding", "cp1252", status=2).err
    for trial in (["--dry-run"], []):
        run("correct", store, fix, "--encoding", "cp1252", "--blanks", "keep", "--request-id", "R", *trial)
        assert "--leave-similar" in run("forget", store, "--subjects", "c-7", *trial, status=2).err
    assert (
        "another request" in run("forget", store, "--subjects", "C-7", "--request-id", "R", "--dry-run", status=2).err
    )
    run("forget", store, "--subjects", "c-7", "C-8", "--leave-similar", "--skip-unknown")
    assert [each["rows_left"] for each in json.loads(run("log", store, "--json").out)] == [120, 120, 118]


@pytest.mark.parametrize(
    "sizes", [["--shards", 10**9], ["--slices", 10**9], ["--epochs", 10**9], ["--shards", 1000, "--slices", 100]]
)
def test_sizes_past_their_limits_are_refused(sizes, run, table, tmp_path):
    assert (
        "over the limit" in run("fit", table, "--store", tmp_path / "s", *FIT, "--model", "sisa", *sizes, status=2).err
    )


@pytest.mark.parametrize("redirection", [">&-", ">/dev/full"])
def test_an_erasure_succeeds_in_an_ascii_locale_and_with_nowhere_to_print(redirection, run, tmp_path):
    if not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")
    table = write(tmp_path / "t.csv", [ROWS[0] | {"customer": "Zoë"}, *ROWS[1:]])
    run("fit", table, "--store", store := tmp_path / "störe", *FIT)
    command = ["sh", "-c", f'"$@" {redirection}', "sh", sys.executable, "-m", "jaxunlearn", "forget", store]
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run([*command, "--subjects", "Zoë"], env=os.environ | locale, capture_output=True, text=True)
    assert (done.returncode, "forget: rows 1" in done.stderr) == (0, True), done.stderr
    run("log", store, "--subject", "Zoë")


def semicolons(text):
    return text.replace(",", ";").replace(".", ",")


def upper_header(text):
    header, rest = text.split("\n", 1)
    return f"{header.upper()}\n{rest}"


@pytest.mark.parametrize(
    "respelt",
    [
        semicolons,
        upper_header,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ", "),
        lambda text: "Loans, as of May\n\n" + text.replace("\n", "\n\n,,,,,,\n", 3),
    ],
)
def test_the_same_table_saved_otherwise_gives_the_same_model(respelt, run, store, table, tmp_path):
    (other := tmp_path / "other.csv").write_bytes(respelt(table.read_text(encoding="utf-8")).encode())
    run("fit", other, "--store", tmp_path / "other", *FIT)
    outputs = {run("predict", folder, rows).out for folder in (store, tmp_path / "other") for rows in (table, other)}
    assert len(outputs) == 1


def test_an_unseen_category_counts_as_missing_and_is_reported(run, store, tmp_path):
    output = run(
        "predict", store, write(tmp_path / "new.csv", [ROWS[1] | {"city": city} for city in ("Lima", "", "Oslo")])
    )
    unseen, missing, known = (row["probability_yes"] for row in parsed(output))
    assert unseen == missing != known
    assert "Unseen categories of 'city' count as missing, in 1 of the rows" in output.err


def test_text_stays_text_for_a_spreadsheet(run, tmp_path):
    ids = ["=1+1", "@SUM(A1)", "+a", "-1+2", "-5", 'a,"b"', "007"]
    rows = [row | {"paid": "=cmd()" if row["paid"] == "yes" else "-no"} for row in ROWS]
    run("fit", write(tmp_path / "table.csv", rows), "--store", tmp_path / "store", *FIT)
    asked = write(
        tmp_path / "asked.csv", [ROWS[1] | {"loan": name, "age": 18 + 10 * at} for at, name in enumerate(ids)]
    )
    found = parsed(run("predict", tmp_path / "store", asked))
    assert [row["id"] for row in found] == ["'=1+1", "'@SUM(A1)", "'+a", "'-1+2", "-5", 'a,"b"', "007"]
    assert {row["prediction"] for row in found} == {"'=cmd()", "'-no"}


def test_an_id_used_as_a_category_is_refused_and_leaves_no_folder(run, tmp_path):
    rows = [{"name": "n" + "".join(chr(97 + int(digit)) for digit in str(at)), "y": at % 2} for at in range(1500)]
    error = run("fit", write(tmp_path / "t.csv", rows), "--store", tmp_path / "store", "--target", "y", status=2).err
    assert "'name' has 1,500 different values" in error
    assert not (tmp_path / "store").exists()


def test_a_repeated_header_is_not_a_row(run, tmp_path):
    (tmp_path / "t.csv").write_text("city,paid\nBonn,yes\ncity,paid\nOslo,no\n")
    assert (
        "row 3 repeats" in run("fit", tmp_path / "t.csv", "--store", tmp_path / "s", "--target", "paid", status=2).err
    )


def test_log_and_verify_load_no_heavy_library_and_reading_a_table_loads_no_pandas(store, table):
    script = (
        "import sys; from jaxunlearn.cli import main; "
        "assert not main(['log', sys.argv[1]]) + main(['verify', sys.argv[1]]); "
        "assert not {'jax', 'pyarrow', 'pandas'} & set(sys.modules); "
        "from jaxunlearn.tables.reader import read_table; "
        "cells = read_table(sys.argv[2], expect=['loan']); cells.feature('income'), cells.feature('city'); "
        "assert 'pandas' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script, store, table], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_request_that_cannot_be_proved_exact_changes_nothing(run, store, monkeypatch):
    before, forget = files(store), ("forget", store, "--subjects", "C-3", "--request-id", "T-1")
    with monkeypatch.context() as patch:
        patch.setattr(Minimum, "guarantee", lambda *_: None)
        output = run(*forget, status=1)
    assert "Nothing was changed" in output.err
    assert (output.out, files(store)) == ("", before)
    assert "forget: rows 2" in run(*forget).out


def test_a_record_is_printed_or_saved_and_its_answer_is_the_exit_status(run, store, tmp_path):
    run("forget", store, "--subjects", "C-3", "--request-id", "Zoë <b>")
    printed = run("record", store, "1", "--subject", "C-3").out
    assert printed.startswith("Was the person erased from the store and its model? Yes, checked directly.\n")
    assert printed.isascii()
    run("record", store, "Zoë <b>", "--out", out := tmp_path / "record.json", "--requested-at", "2026-03-14")
    twin = json.loads(out.read_text())
    assert (twin["answer"], twin["request_id"], twin["requested_at"]) == ("yes", "Zoë <b>", "2026-03-14")
    assert "has no receipt '7'" in run("record", store, "7", status=2).err
    assert "inside the store" in run("record", store, "1", "--out", store / "record.html", status=2).err
    assert "End the name" in run("record", store, "1", "--out", tmp_path / "record.pdf", status=2).err
    (store / "copy.csv").touch()
    assert "No. The store fails" in run("record", store, "1", "--out", out, status=1).out
    assert json.loads(out.read_text())["answer"] == "no"
