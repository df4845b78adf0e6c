"""Training, a request and an audit over an ArrayRecord file: time, peak memory and the records that each reads.

Each runs in a fresh process, which loads what the one before saved. The file is written to the temporary folder.

Run: python -m benchmarks.streaming
"""

import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import optax

import jaxunlearn as ju
from benchmarks.duel import accuracy
from benchmarks.record import alone, arguments, peak_bytes, positive, record

SHAPE, CLASSES, UNSEEN, FORGET = (64, 64, 3), 10, 1000, 100
_VALUES, _AT_ONCE = int(np.prod(SHAPE)), 256
RECIPE = ju.Recipe(lambda key: ju.nets.mlp([_VALUES, 16, CLASSES], key=key), optax.adam(1e-4), epochs=1, batch_size=128)
REQUEST = ju.Request.rows(range(FORGET))


def images(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Noise, over a faint pattern for each class."""
    patterns = np.random.default_rng(0).integers(0, 16, (CLASSES, *SHAPE), np.uint8)
    return rng.integers(0, 240, (len(labels), *SHAPE), np.uint8) + patterns[labels]


def labels_of(rows: int) -> np.ndarray:
    return np.random.default_rng(rows).integers(CLASSES, size=rows)


def unseen(seed: int) -> ju.Dataset:
    labels = (rng := np.random.default_rng(seed)).integers(CLASSES, size=UNSEEN)
    return ju.Dataset(images(labels, rng), labels)


def write(folder: Path, rows: int) -> int:
    from array_record.python.array_record_module import ArrayRecordWriter

    writer, rng = ArrayRecordWriter(str(folder / "rows"), "group_size:1,uncompressed"), np.random.default_rng(1)
    for labels in np.array_split(labels_of(rows), -(-rows // _AT_ONCE)):
        for image in images(labels, rng):
            writer.write(image.tobytes())
    writer.close()
    return (folder / "rows").stat().st_size


def train(folder: Path, data: ju.Dataset) -> dict[str, Any]:
    model = ju.train(RECIPE, data)
    ju.save(model, folder / "model")
    ju.save(data, folder / "before")
    return {"accuracy": accuracy(model, unseen(3))}


def request(folder: Path, data: ju.Dataset) -> dict[str, Any]:
    model, method = ju.load(folder / "model", recipe=RECIPE), ju.deep.NegGradPlus()  # the default reads every row
    result = ju.unlearn(model, data, REQUEST, method, validation=unseen(2), throw=False)
    ju.save(result.model, folder / "unlearned")
    ju.save(result.data, folder / "data")
    saved = sum(path.stat().st_size for path in (folder / "data").rglob("*") if path.is_file())
    return {"status": result.status, "accuracy": accuracy(result.model, unseen(3)), "saved_data_bytes": saved}


def audit(folder: Path, data: ju.Dataset) -> dict[str, Any]:
    original, unlearned = (ju.load(folder / name, recipe=RECIPE) for name in ("model", "unlearned"))
    references = ju.audit.references(RECIPE, data, REQUEST, count=2)
    report = ju.audit.evaluate(original, unlearned, data, REQUEST, holdout=unseen(3), references=references)
    return {"verdict": report.verdict, "references": len(references)}


def measured(stage: Callable[[Path, ju.Dataset], dict[str, Any]], folder: Path, rows: int) -> dict[str, Any]:
    import grain

    reads, touched = itertools.count(), np.zeros(rows, bool)

    def decode(position: int, encoded: bytes) -> np.ndarray:
        touched[position] = next(reads) >= 0
        return np.frombuffer(encoded, np.uint8).reshape(SHAPE)

    start = perf_counter()
    source = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(folder / "rows")).map_with_index(decode)
    data = ju.Dataset(source, labels_of(rows)) if stage is train else ju.load(folder / "before", source=source)
    figures = stage(folder, data)
    figures |= {"seconds": perf_counter() - start, "peak": peak_bytes()}
    figures |= {"reads": next(reads), "rows_read": int(touched.sum())}
    print(f"{rows:,} rows, {stage.__name__}: {figures}", flush=True)
    return figures


def run(rows: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        size = alone(write, folder := Path(name), rows)
        stages = {stage.__name__: alone(measured, stage, folder, rows) for stage in (train, request, audit)}
    return {"rows": rows, "file_bytes": size, "stages": stages}


def main() -> None:
    parser = arguments(__doc__, "streaming")
    parser.add_argument("--rows", type=positive, nargs="+", default=[35_000, 350_000], help="each takes 12 kB of disk")
    args = parser.parse_args()
    record(args.out, {"runs": [run(rows) for rows in args.rows]}, "grain", "array-record")


if __name__ == "__main__":
    main()
