"""One process of the store's benchmark, which prints its times as JSON.

It imports nothing of this folder, so that it also runs on the release, and so that its start-up is that of its library.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def timed(call: Callable[..., Any], *arguments: Any, **options: Any) -> dict[str, float]:
    start, used = time.perf_counter(), time.process_time()
    call(*arguments, **options)
    return {"seconds": time.perf_counter() - start, "processor_seconds": time.process_time() - used}


def sizes(folder: Path) -> dict[tuple[Path, int], int]:
    return {(path, path.stat().st_mtime_ns): path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def store(table: str, later: str, folder: str, people: list[str], many: list[str], **options: Any) -> dict[str, Any]:
    """A fit and a request on a small table come first, so that no time includes an import."""
    import jaxunlearn as ju

    ju.store.fit(later, f"{folder}-small", **options).forget(ids=Path(later).read_text().split("\n")[1].split(",")[0])
    found = {"fit": [timed(ju.store.fit, table, folder, **options)]}
    served = ju.store.Store(folder)

    def request(name: str, call: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        before, sample = sizes(served.folder), timed(call, *arguments, **keywords)
        after = sizes(served.folder)
        written = sum(size for key, size in after.items() if key not in before)
        found.setdefault(name, []).append(sample | {"written": written, "stored": sum(after.values())})

    for name in people:
        request("forget one", served.forget, subjects=name)
    if many:
        request("add", served.add, later)
        request("forget many", served.forget, subjects=many)
    return found


def refit(table: str, person: str, target: str, id: str, subject: str, text: list[str]) -> dict[str, Any]:
    """What a user could do instead. It neither saves the rows nor the model, and stops at scikit-learn's tolerance."""
    import pandas as pd
    from sklearn.compose import make_column_transformer
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    def fit(frame: Any) -> None:
        kept = frame[frame[subject] != person]
        x = kept.drop(columns=[target, id, subject])
        numbers = list(x.select_dtypes("number"))
        steps = make_column_transformer(
            (make_pipeline(SimpleImputer(), StandardScaler()), numbers),
            (OneHotEncoder(), [name for name in x if name not in (*numbers, *text)]),
            *((TfidfVectorizer(), name) for name in text),
        )
        make_pipeline(steps, LogisticRegression(max_iter=1000)).fit(x, kept[target])

    frames: list[Any] = []
    return {
        "read": [timed(lambda: frames.append(pd.read_csv(table, engine="pyarrow")))],
        "fit": [timed(fit, frames[0])],
    }


if __name__ == "__main__":
    job: Any = {"store": store, "refit": refit}[sys.argv[1]]
    print(json.dumps(job(**json.loads(sys.argv[2]))))
