"""The commands over a deletion store: their arguments. The work is in `store_commands.py`."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxunlearn.core.text import typed

_LIST: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}


def register(commands: Any) -> None:
    def command(name: str, about: str, *, table: str | None = None) -> Callable[..., Any]:
        parser = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        parser.set_defaults(command=lambda arguments: _run(name, arguments))
        parser.register("type", None, typed)  # for every argument that has no type of its own
        if name != "fit":
            parser.add_argument("store", type=Path, metavar="DIR", help="a folder made by fit")
        if table is not None:
            parser.add_argument("table", type=Path, metavar="TABLE", help=f"a CSV, TSV, Parquet or Excel file {table}")
            add = parser.add_argument_group("how the table is written").add_argument
            add("--columns", nargs="+", metavar="COL", help="the names of the columns, for a file with no header")
            add("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark, if the file leaves it unclear")
            add("--sheet", metavar="NAME", help="of a workbook")
            add("--encoding", metavar="NAME", help="of a text file (default: UTF-8)")
            add(
                "--date-order",
                choices=("dmy", "mdy"),
                help="of dates such as 03/04/2021, if a column leaves it unclear",
            )
        if name in ("forget", "correct"):
            about = "the ids are row numbers from 0, although a column or the index numbered the rows otherwise"
            parser.add_argument("--row-numbers", action="store_true", help=about)
        if name in ("forget", "correct", "add"):
            about = "your reference for the ledger, with no name in it; the same request under it changes nothing"
            parser.add_argument("--request-id", metavar="R", help=about)
            parser.add_argument("--dry-run", action="store_true", help="only show the rows hit and the expected cost")
        return parser.add_argument

    add = command("fit", "make a store from a table, and train its model", table="to train on")
    add("--store", type=Path, metavar="DIR", required=True, help="a new or empty folder")
    add("--target", metavar="COL", required=True, help="the column to predict")
    add("--id", metavar="COL", help="the column that names each row (default: rows are numbered from 0)")
    add("--subject", metavar="COL", help="the column that says whose row each is")
    add("--model", choices=("logistic", "svm", "ridge", "sisa"), default="logistic", help="default: logistic")
    add("--drop", metavar="COL", **_LIST, help="columns to leave out")
    add("--categorical", metavar="COL", **_LIST, help="columns to read as categories, whatever they hold")
    add("--text", metavar="COL", **_LIST, help="columns of free text")
    add(
        "--encoder",
        metavar="NAME",
        help="a pretrained encoder for them, or its folder (default: they are read as terms)",
    )
    add("--missing", metavar="TEXT", **_LIST, help="what stands for a missing value, besides an empty cell")
    add("--l2", type=float, help="a linear model's penalty (default: 1)")
    for name, default in (("shards", 8), ("slices", 2), ("epochs", 12), ("seed", 0)):
        add(f"--{name}", type=int, metavar="N", help=f"for SISA (default: {default})")

    add = command("forget", "erase rows, people or columns from a store and its model")
    add("--ids", metavar="ID", **_LIST, help="rows to erase")
    add("--subjects", metavar="NAME", **_LIST, help="people to erase")
    add("--features", metavar="COL", **_LIST, help="columns to erase")
    about = "a name on each line (subjects, if the store has any, or else ids); or a table with one of those columns"
    add("--from-file", type=Path, metavar="F", **_LIST, help=about)
    add("--encoding", metavar="NAME", help="of those files (default: UTF-8)")
    add("--leave-similar", action="store_true", help="keep names spelt like those given, instead of refusing")
    add("--skip-unknown", action="store_true", help="warn of names that the store does not hold, instead of refusing")

    add = command("correct", "replace values in a store, and update its model", table="with the id and the new values")
    add("--blanks", choices=("keep", "erase"), help="what a blank does to a stored value (default: it is refused)")
    add("--allow-new", action="store_true", help="take a new class, or a category or name close to a known one")

    add = command("add", "add rows to a store, and update its model", table="with every column that the store holds")
    add("--drop", metavar="COL", **_LIST, help="columns that the fitted table did not have, to leave out")
    add("--allow-new", action="store_true", help="take a new class, or a category or name close to a known one")
    add("--bring-back", action="store_true", help="take ids and people who were erased, instead of refusing")

    command("predict", "write a store's predictions to standard output as CSV", table="with the input columns")

    add = command("log", "list a store's receipts, or find one")
    add("--json", action="store_true", help="export them in full")
    add("--request-id", metavar="R", help="only that request's; the exit status is 1 if there is none")
    add("--subject", metavar="NAME", help="only the one that erased this person; likewise")
    add("--id", metavar="ID", help="only the one that erased this row; likewise")

    add = command("verify", "check a store's files and its chain of receipts")
    add("--replay", action="store_true", help="also fit again from the remaining rows, and compare")

    add = command("record", "check a store, and write one sheet in plain words on one of its requests")
    add("receipt", metavar="RECEIPT", help="its request id, number or hash, as log shows them")
    add("--out", type=Path, metavar="FILE", help="an .html or .json file (default: print the sheet)")
    add("--subject", metavar="NAME", help="name this person on the sheet, if the receipt erased them")
    add("--id", metavar="ID", help="name this row on the sheet, likewise")
    add("--requested-at", metavar="WHEN", help="when the request reached you, as 2026-03-14 or 2026-03-14T09:30+01:00")


def _run(name: str, arguments: argparse.Namespace) -> int:
    from jaxunlearn.cli import store_commands

    return getattr(store_commands, name)(arguments)
