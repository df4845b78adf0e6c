"""BANKING77 (Casanueva et al., 2020): customers' messages to a bank, each with one of 77 intents."""

import csv
from pathlib import Path

import numpy as np

FILES = ("banking77/train.csv", "banking77/test.csv")
MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
ENCODERS = (MINI_LM, "intfloat/e5-small-v2", "distilbert/distilbert-base-uncased")


def read(folder: Path, part: str) -> tuple[list[str], np.ndarray]:
    """The texts and the intents of the "train" or "test" rows."""
    with (folder / "banking77" / f"{part}.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], np.array([row["category"] for row in rows])
