"""How the stores in format_2/ were made: python -m tests.store.samples FOLDER

Segments and volumes are set small, so that a few rows and receipts give every kind of file.
"""

import sys
from pathlib import Path
from unittest import mock

from tests.store.tables import customers, fit

ASKED = [
    {"city": city, "age": "30", "income": "12.5", "since": "2020-03-04", "note": "paid late"}
    for city in ("Bonn", "Oslo", "")
]


def make(folder, model):
    rows = [row | {"since": f"20{10 + at % 14}-05-17"} for at, row in enumerate(customers(121))]
    options = {"shards": 2, "slices": 1}
    if model == "logistic":
        rows = [row | {"note": ["paid late", "on time", ""][at % 3]} for at, row in enumerate(rows)]
        options = {"text": ["note"]}
    with mock.patch("jaxunlearn.store.data.segments.LEAST_ROWS", 50):
        store = fit(folder / model, rows[:-1], model, **options)
    with mock.patch("jaxunlearn.store.commit.VOLUME_BYTES", 0):
        store.forget(subjects="C-1", request_id="first")
    store.add({name: [value] for name, value in (rows[-1] | {"customer": "Zoë"}).items()}, request_id="second")
    store.correct({"loan": ["007"], "age": ["44"]}, request_id="third")
    with (folder / f"{model}.csv").open("w", newline="", encoding="utf-8") as file:
        store.predict({name: [row[name] for row in ASKED] for name in ASKED[0]}).write_csv(file)


if __name__ == "__main__":
    (target := Path(sys.argv[1])).mkdir()
    for each in ("logistic", "sisa"):
        make(target, each)
