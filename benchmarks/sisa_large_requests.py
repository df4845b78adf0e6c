"""Requests that hit most of an ensemble's shards, against fitting it again, on generated rows.

Run: python -m benchmarks.sisa_large_requests
"""

import contextlib
import itertools
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import optax

import jaxunlearn as ju
from benchmarks.record import arguments, positive, record
from jaxunlearn.experiment.timing import measure

RECIPE = ju.Recipe(lambda key: ju.nets.mlp([64, 64, 4], key=key), optax.adam(3e-3), epochs=10, batch_size=64)


def case(data: ju.Dataset, shards: int, head: Any, on_disk: bool, repeats: int) -> dict[str, Any]:
    """Each request names the first slice of its shards, which is the most that it can cost."""
    options, ready = {"shards": shards, "slices": 2, "head": head}, {}
    with tempfile.TemporaryDirectory() as place:
        first, folder = (Path(place, name) if on_disk else None for name in ("first", "run"))
        ensemble = ju.sisa.fit(RECIPE, data, checkpoints=first, **options)
        own, slices = ensemble.placement(data)
        ids = [data.ids[(own == shard) & (slices == 0)][0] for shard in range(shards)]
        requests = {"most": ju.Request.rows(ids[: shards * 4 // 5]), "all": ju.Request.rows(ids)}
        after = requests["all"].resolve(data).after

        @contextlib.contextmanager
        def around(name: str, turn: int) -> Iterator[None]:
            ready["model"] = ensemble
            if first and folder:
                shutil.rmtree(folder, ignore_errors=True)
                if name != "fit":
                    ready["model"] = ju.load(shutil.copytree(first, folder), recipe=RECIPE)
            yield

        calls: dict[str, Any] = {
            name: lambda _, request=request: ju.unlearn(ready["model"], data, request)
            for name, request in requests.items()
        }
        calls["fit"] = lambda _: ju.sisa.fit(RECIPE, after, checkpoints=folder, **options)
        timings = measure(calls, repeats=repeats, around=around)
    print(head, on_disk, {name: (round(each.first, 2), round(each.median, 2)) for name, each in timings.items()})
    return {"head": head, "on_disk": on_disk, **{name: each.as_json() for name, each in timings.items()}}


def main() -> None:
    parser = arguments(__doc__, "sisa_large_requests", repeats=3)
    parser.add_argument("--rows", type=positive, default=20_000)
    parser.add_argument("--shards", type=positive, default=10)
    args = parser.parse_args()
    x = np.random.default_rng(0).standard_normal((args.rows, 64), np.float32)
    data = ju.Dataset(x, (x[:, :4] * x[:, 4:8]).argmax(axis=1))
    cases = [case(data, args.shards, *each, args.repeats) for each in itertools.product((None, "joint"), (False, True))]
    record(args.out, {"rows": args.rows, "shards": args.shards, "cases": cases})


if __name__ == "__main__":
    main()
