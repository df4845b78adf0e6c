"""A small customer table, in which one person is unlike anyone else."""

import contextlib
import csv
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import jaxunlearn as ju
from jaxunlearn.checkpoint.manifest import MANIFEST, glance, serialised, sha256

ODD = {"customer": "Zebulon-Quist", "city": "Ultima-Thule", "income": "987654321.125"}
ROLES = {"id": "loan", "subject": "customer"}
QUICK = {"sisa": {"shards": 3, "epochs": 20}}


def customers(count=240, seed=0):
    rng = np.random.default_rng(seed)
    rows = []
    for number in range(count):
        city, age, income = rng.choice(["Bonn", "Köln", "Oslo", ""]), rng.integers(18, 80), rng.lognormal(3, 1)
        score = (age - 45) / 8 + 2 * (city == "Oslo") + rng.normal()
        row = {"loan": f"{number:03d}", "customer": f"C-{number // 2}", "city": str(city), "age": str(age)}
        row |= {"income": f"{income:.2f}" if number % 9 else "", "paid": "yes" if score > 0 else "no"}
        rows.append(row | {"amount": f"{1e4 * score:.1f}"})
    rows[5] |= ODD | {"loan": "odd-loan-1"}
    rows[50] |= {"customer": ODD["customer"], "loan": "odd-loan-2"}
    return rows


def without(rows, *names):
    return [row for row in rows if row["customer"] not in names]


def write(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def fit(folder, rows, model="logistic", **options):
    target, other = ("amount", "paid") if model == "ridge" else ("paid", "amount")
    options = {"target": target, "drop": [other], **ROLES, **QUICK.get(model, {})} | options
    return ju.store.fit(write(Path(f"{folder}.csv"), rows), folder, model=model, **options)


@contextlib.contextmanager
def untrained():
    """For tests in which the rows are at stake, and training would take nearly all the time."""

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxunlearn.store.models.linear.train", lambda *_: {})
        yield


def answers(store, rows):
    found = store.predict({name: [row[name] for row in rows] for name in rows[0]})
    return found.predicted if found.probabilities is None else found.probabilities


def assert_alike(store, other, rows, *, bitwise=False):
    ours, theirs = answers(store, rows), answers(other, rows)
    if bitwise or ours.dtype.kind == "U":
        np.testing.assert_array_equal(ours, theirs)
    else:
        np.testing.assert_allclose(ours, theirs, rtol=1e-13, atol=1e-6)


def files(folder):
    return {path: path.read_bytes() for path in sorted(Path(folder).rglob("*")) if path.is_file()}


def resign(store, **entries):
    """As someone would who knows the format."""
    manifest = glance(store.folder) | entries
    del manifest["checksum"]
    manifest["files"] = {name: sha256(store.folder / manifest["folder"] / name) for name in manifest["files"]}
    if "parts" in manifest:
        manifest["parts"] = {name: sha256(store.folder / "parts" / name) for name in manifest["parts"]}
    (store.folder / MANIFEST).write_bytes(serialised(manifest))


def parts(store, role):
    """That file of each segment."""
    return [store.folder / "parts" / each["files"][role] for each in glance(store.folder)["segments"]]


def stored(store):
    """The rows, as the manual says to read them without the library."""
    pairs = zip(parts(store, "names"), parts(store, "inputs"), strict=True)
    tables = [(pq.read_table(names).to_pylist(), feather.read_table(inputs).to_pylist()) for names, inputs in pairs]
    return [first | second for each in tables for first, second in zip(*each, strict=True)]


def found_in(folder, texts):
    """Those that are in any file's bytes, or in a Parquet file once it is unpacked."""
    unpacked = [str(pq.read_table(path).to_pydict()).encode() for path in Path(folder).rglob("*.parquet")]
    contents = [*files(folder).values(), *unpacked]

    def forms(text):
        yield from (text.encode(encoding) for encoding in ("utf-8", "utf-16-le", "utf-32-le"))
        if text.replace(".", "").isdigit():
            yield np.float64(text).tobytes()

    return [text for text in texts if any(form in content for form in forms(text) for content in contents)]
