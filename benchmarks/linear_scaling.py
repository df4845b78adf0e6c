"""How time and memory grow with the rows, on 200 dense features. Each size runs in a process of its own.

Run: python -m benchmarks.linear_scaling
"""

from functools import partial
from typing import Any

import numpy as np

import jaxunlearn as ju
from benchmarks.generated import random_rows
from benchmarks.record import against, alone, arguments, peak_bytes, record
from benchmarks.refits import race, speed_up
from jaxunlearn.experiment.timing import measure, timed

FEATURES = 200


def run(rows: int, against_refits: bool) -> dict[str, Any]:
    rng = np.random.default_rng(0)

    def problem(count: int) -> tuple[np.ndarray, np.ndarray]:
        x = rng.standard_normal((count, FEATURES))
        return x, x @ rng.standard_normal(FEATURES) / 7 + rng.logistic(size=count) > 0

    def forget(model: ju.Model, data: ju.Dataset, method: ju.Method, _: int) -> ju.Result:
        return ju.unlearn(model, data, ju.Request.rows(rng.integers(0, len(data), rng.integers(50, 151))), method)

    # A small problem first, to tell the memory of Python, JAX and its compiler from what grows with the rows.
    methods: dict[str, ju.Method] = {"stored_step": ju.linear.SecondOrder("stored"), "newton": ju.linear.Newton()}
    small = ju.Dataset(*problem(5000))
    forget(ju.linear.fit(small), small, methods["stored_step"], 0)
    runtime = peak_bytes()

    x, y = problem(rows)
    checking, data = timed(lambda: ju.Dataset(x, y))
    fitting, model = timed(lambda: ju.linear.fit(data))
    timings = {
        name: measure({name: partial(forget, model, data, method)}, repeats=20)[name].as_json()
        for name, method in methods.items()
    }
    memory = {"data_bytes": x.nbytes, "runtime_bytes": runtime, "peak_bytes": peak_bytes()}
    results = {name: forget(model, data, method, 0) for name, method in methods.items()}
    residuals = {name: ju.linear.gradient_residual(each.model, each.data) for name, each in results.items()}
    figures = {"rows": rows, "fit": checking + fitting, **timings, **memory, "gradient_residual": residuals}
    return figures | ({"race": race(data, random_rows(data, 100, seed=0), repeats=3)} if against_refits else {})


def main() -> None:
    parser = arguments(__doc__, "linear_scaling")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 300_000, 1_000_000])
    args = parser.parse_args()
    sizes = []
    for rows in args.rows:
        sizes.append(size := alone(run, rows, rows == max(args.rows)))
        print(
            f"{rows:>9,} rows: fit {size['fit']:.2f} s, Newton {size['newton']['median'] * 1e3:.0f} ms, stored step "
            f"{size['stored_step']['median'] * 1e3:.2f} ms; peak {size['peak_bytes'] / 1e6:.0f} MB, which is "
            f"{size['peak_bytes'] / size['data_bytes']:.2f} times the data, or "
            f"{(size['peak_bytes'] - size['runtime_bytes']) / size['data_bytes']:.2f} without the runtime"
        )
    largest = max(sizes, key=lambda size: size["rows"])
    target = against(f"{largest['rows']:,} rows against the quicker refit", speed_up(largest["race"]), 15, 50)
    record(args.out, {"sizes": sizes, "targets": [target]}, "scikit-learn")


if __name__ == "__main__":
    main()
