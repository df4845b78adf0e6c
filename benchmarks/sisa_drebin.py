"""Warnecke et al.'s sharding baseline: 20 logistic models on Drebin lose URL columns, beside one model and Newton.

Run: python -m benchmarks.sisa_drebin --data FOLDER
"""

import statistics
from functools import partial

import jax
import numpy as np
import optax
from sklearn.metrics import f1_score

import jaxunlearn as ju
from benchmarks.linear_drebin import load
from benchmarks.record import arguments, record
from jaxunlearn.experiment.timing import measure


def logistic(key: jax.Array) -> ju.Model:
    return ju.Model.from_fn(_logits, np.zeros(2081, np.float32))


def _logits(coef: jax.Array, x: jax.Array) -> jax.Array:
    return (x @ coef)[:, None] * np.arange(2, dtype=np.float32)


def main() -> None:
    parser = arguments(__doc__, "sisa_drebin", data="drebin/", repeats=3)
    args = parser.parse_args()
    data, test = (
        ju.Dataset(rows.x, (rows.y > 0).astype(int)) for rows in (load(args.data, "train"), load(args.data, "test"))
    )

    def optimizer(steps: int) -> optax.GradientTransformation:
        # Each shard has the one model's objective: l2 = 1 beside the sum of its own rows' losses.
        return optax.chain(
            optax.add_decayed_weights(20 / len(data)), optax.adam(optax.cosine_decay_schedule(0.1, steps))
        )

    recipe = ju.Recipe(logistic, optimizer, epochs=10, batch_size=128)
    models = {
        "Newton": ju.linear.fit(data, intercept=False),
        "20 shards": ju.sisa.fit(recipe, data, shards=20, aggregate="vote"),
    }
    rng, urls = np.random.default_rng(0), np.load(args.data / "drebin" / "url_columns.npy")
    requests = [ju.Request.features(rng.choice(urls, 100, replace=False)) for _ in range(args.repeats + 1)]
    served: dict[str, list[ju.Result]] = {name: [] for name in models}

    def serve(name: str, index: int) -> None:
        served[name].append(ju.unlearn(models[name], data, requests[index]))

    figures = {}
    for name, timing in measure({name: partial(serve, name) for name in models}, repeats=args.repeats).items():
        results = served[name][1:]
        predictions = [result.model.predict(test) for result in results]
        figures[name] = {
            "seconds": statistics.mean(timing.samples),
            "calls": timing.as_json(),
            "shards": [len(result.diagnostics.get("shards", ())) for result in results],
            "accuracy": float(np.mean([each == test.y for each in predictions])),
            "macro_f1": float(np.mean([f1_score(test.y, each, average="macro") for each in predictions])),
        }
        print(name, figures[name])
    record(args.out, figures)


if __name__ == "__main__":
    main()
