"""The heads' defaults beside a logistic probe that is tuned on validation rows, for several encoders."""

from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedShuffleSplit

import jaxunlearn as ju
from benchmarks import banking77
from benchmarks.record import arguments, positive, record

IMAGE_ENCODER = "timm/resnet18.a1_in1k"
STRENGTHS = (1, 3, 10, 30, 100, 300)


def main() -> None:
    parser = arguments(__doc__, "pretrained_accuracy", data="banking77/ and cifar10/")
    parser.add_argument("--images", type=positive, default=4000, help="to train on; half as many are tested")
    options = parser.parse_args()
    texts = [banking77.read(options.data, part) for part in ("train", "test")]
    images = [_cifar(options.data, "train", options.images), _cifar(options.data, "test", options.images // 2)]
    cases = [_case(name, "BANKING77", *texts) for name in banking77.ENCODERS]
    cases.append(_case(IMAGE_ENCODER, "CIFAR-10", *images))
    record(options.out, {"cases": cases}, "scikit-learn")


def _cifar(folder: Path, part: str, count: int) -> tuple[list[bytes], np.ndarray]:
    from pyarrow import parquet

    table = parquet.read_table(folder / "cifar10" / f"{part}.parquet")
    rows = (table[:count] if part == "train" else table[-count:]).to_pylist()
    return [row["img"]["bytes"] for row in rows], np.array([row["label"] for row in rows])


def _case(name: str, data: str, train: tuple[Any, np.ndarray], test: tuple[Any, np.ndarray]) -> dict[str, Any]:
    """Every head gets the same embeddings, which are computed once."""
    encoder, y, test_y = ju.pretrained.load(name), train[1], test[1]
    x, test_x = encoder.embed(train[0]), encoder.embed(test[0])
    case = {"encoder": name, "data": data, "rows": len(y), "test_rows": len(test_y)}
    for head in ("ridge", "logistic"):
        model = ju.pretrained.fit(np.asarray, ju.Dataset(x, y), head=head)
        case[head] = _scores(model.probabilities(test_x), model.classes, test_y)
    centre, scale = x.mean(axis=0), np.sqrt(x.var(axis=0).sum())
    split = StratifiedShuffleSplit(1, test_size=0.2, random_state=0)
    probe = GridSearchCV(LogisticRegression(max_iter=1000), {"C": STRENGTHS}, cv=split).fit((x - centre) / scale, y)
    case["probe"] = _scores(probe.predict_proba((test_x - centre) / scale), probe.classes_, test_y) | probe.best_params_
    print(case, flush=True)
    return case


def _scores(probabilities: np.ndarray, classes: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """Accuracy, and the expected calibration error over ten bins of confidence."""
    right, confidence = classes[probabilities.argmax(axis=1)] == y, probabilities.max(axis=1)
    gaps = np.bincount(np.minimum(10 * confidence, 9).astype(int), right - confidence)
    return {"accuracy": float(right.mean()), "calibration_error": float(np.abs(gaps).sum() / len(y))}


if __name__ == "__main__":
    main()
