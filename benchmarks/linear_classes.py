"""Ten rows leave a logistic regression with 77 classes, on sentence embeddings of BANKING77.

Run: python -m benchmarks.linear_classes --data FOLDER
"""

import csv
from pathlib import Path

import numpy as np

import jaxunlearn as ju
from benchmarks import needs
from benchmarks.generated import random_rows
from benchmarks.peers import mend_torchvision
from benchmarks.record import against, alone, arguments, record
from benchmarks.refits import race

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
L2 = 0.1


def embedded(path: Path) -> tuple[np.ndarray, list[str]]:
    """Mean-pooled embeddings of unit length, and their labels."""
    mend_torchvision()
    import torch
    from transformers import AutoModel, AutoTokenizer

    with path.open(encoding="utf-8", newline="") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: len(row["text"]))
    tokenizer, encoder, sums = AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER), []
    with torch.no_grad():
        for start in range(0, len(rows), 128):
            batch = tokenizer([row["text"] for row in rows[start : start + 128]], padding=True, return_tensors="pt")
            sums.append((encoder(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(sums).double()).numpy(), [row["category"] for row in rows]


def main() -> None:
    parser = arguments(__doc__, "linear_classes", data="banking77/", repeats=3)
    args = parser.parse_args()
    needs.require(parser, needs.package("torch"), needs.package("transformers"))
    data = ju.Dataset(*alone(embedded, args.data / "banking77" / "train.csv"))
    figures = race(data, random_rows(data, 10, seed=0), args.repeats, warm=True, l2=L2)
    cold = figures["cold refit"]["median"]
    targets = [
        against("ten rows against a cold refit", cold / figures["request"]["median"], 3, 10),
        against("our fit against a cold refit", cold / figures["our refit"]["median"], 1, 2),
    ]
    record(args.out, {"figures": figures, "targets": targets}, "scikit-learn")


if __name__ == "__main__":
    main()
