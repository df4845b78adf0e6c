"""What a store should hold and answer, and what its files do hold, worked out without the library."""

import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from pyarrow import feather
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

ROLES = {"id": "loan", "subject": "customer", "target": "paid"}
_WORDS = ("late", "early", "card", "transfer", "moved", "called", "again", "twice")
# Shorter texts turn up in binary files by chance.
_LEAST_LENGTH = 8


def loans(count: int, first: int = 0) -> pd.DataFrame:
    """Two for each customer. Every tenth customer has a city, a word and a great income that nobody else has."""
    rng, numbers = np.random.default_rng(first), np.arange(first, first + count)
    people, age, city = numbers // 2, rng.integers(18, 80, count), rng.choice(["Bonn", "Köln", "Oslo"], count)
    odd = (people % 10 == 0) & (numbers < first + 400)
    notes = [" ".join(words) for words in rng.choice(_WORDS, (count, 3))]
    return pd.DataFrame(
        {
            "loan": [f"loan-{each:06d}" for each in numbers],
            "customer": [f"person-{each:06d}" for each in people],
            "city": np.where(odd, [f"hamlet-{each:06d}" for each in people], city),
            "age": age.astype(float),
            "income": np.where(numbers % 9 == 4, np.nan, rng.lognormal(3 + 3 * odd, 1).round(8)),
            "note": np.where(odd, [f"{note} word{each:06d}" for note, each in zip(notes, people, strict=True)], notes),
            "paid": np.where((age - 45) / 8 + 2 * (city == "Oslo") + rng.logistic(size=count) > 0, "yes", "no"),
        }
    )


def probabilities(rows: pd.DataFrame, asked: pd.DataFrame) -> np.ndarray:
    """Of the logistic model that a store of these rows should have."""
    steps: list[Any] = [
        (make_pipeline(StandardScaler(), SimpleImputer(strategy="constant", fill_value=0)), ["age", "income"]),
        (OneHotEncoder(categories=[sorted(rows["city"].dropna().unique())], handle_unknown="ignore"), ["city"]),
        *([(TfidfVectorizer(), "note")] if "note" in rows else []),
    ]
    model = make_pipeline(make_column_transformer(*steps), LogisticRegression(solver="newton-cholesky", tol=1e-12))
    return model.fit(rows, rows["paid"]).predict_proba(asked)


def stored_rows(folder: Path) -> pd.DataFrame:
    """In the order of their ids, from a store of either format."""
    manifest = json.loads((folder / "manifest.json").read_bytes())
    if manifest["store_format"] == 1:
        rows = pq.read_table(folder / manifest["folder"] / "rows.parquet").to_pandas()
    else:
        pieces = []
        for files in (segment["files"] for segment in manifest["segments"]):
            inputs = feather.read_table(folder / "parts" / files["inputs"])
            inputs = inputs.select([name for name in inputs.column_names if name != "feature:note"]).to_pandas()
            pieces.append(pq.read_table(folder / "parts" / files["names"]).to_pandas().join(inputs))
        rows = pd.concat(pieces)
    return in_order(rows.rename(columns=lambda name: ROLES.get(name, name.partition(":")[2])))


def in_order(rows: pd.DataFrame) -> pd.DataFrame:
    texts = {name: "string" for name in rows if name not in ("age", "income")}
    return rows.astype(texts).sort_index(axis=1).sort_values("loan", ignore_index=True)


def marks_of(gone: pd.DataFrame, left: pd.DataFrame) -> list[str | float]:
    """The names, values and words that only the rows which have gone had."""

    def marks(rows: pd.DataFrame) -> set[str | float]:
        texts = [text for name in rows if name not in ("age", "income") for text in rows[name].dropna().unique()]
        words = {word for text in texts for word in text.split() if len(word) >= _LEAST_LENGTH}
        return words | {each for each in rows["income"].dropna().tolist() if len(repr(each)) >= _LEAST_LENGTH}

    return sorted(marks(gone) - marks(left), key=str)


def traces(folder: Path, marks: list[str | float]) -> list[str | float]:
    """Those that are in any file, as it is or once it is decoded."""
    contents = b"".join(each for path in folder.rglob("*") if path.is_file() for each in _decoded(path))

    def forms(mark: str | float) -> Iterator[bytes]:
        yield from (str(mark).encode(encoding) for encoding in ("utf-8", "utf-16-le", "utf-32-le"))
        if isinstance(mark, float):
            yield from (np.float64(mark).tobytes(), mark.hex().encode())

    return [mark for mark in marks if any(form in contents for form in forms(mark))]


def _decoded(path: Path) -> Iterator[bytes]:
    yield path.read_bytes()
    if path.suffix in (".parquet", ".arrow"):
        table = pq.read_table(path) if path.suffix == ".parquet" else feather.read_table(path)
        for chunk in (chunk for column in table.columns for chunk in column.chunks):
            arrays = [chunk, chunk.dictionary] if hasattr(chunk, "dictionary") else [chunk]
            yield from (buffer.to_pybytes() for each in arrays for buffer in each.buffers() if buffer is not None)
    elif path.suffix == ".npz":
        with zipfile.ZipFile(path) as archive:
            yield from map(archive.read, archive.namelist())
