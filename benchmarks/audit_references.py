"""What an audit costs: reference MLPs on Adult beside a PyTorch loop, and per-sample losses over a million rows.

The references are timed as whole calls. The cold one is the first in its process, so it includes compiling; all
include building the models. PyTorch trains one model after another in one process, with the Adam (fused or not) and
the threads (one or all) that were quickest in a short trial.

Run: python -m benchmarks.audit_references --data FOLDER. It needs PyTorch: `pip install torch`.
"""

import os
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import jax
import jax.monitoring
import numpy as np
import optax

import jaxunlearn as ju
from benchmarks import needs
from benchmarks.record import against, alone, arguments, peak_bytes, positive, record
from jaxunlearn import audit, nets
from jaxunlearn.experiment.config.file import read_config
from jaxunlearn.experiment.config.split import Named
from jaxunlearn.experiment.timing import measure, timed

CONFIG = Path(__file__).parents[1] / "configs" / "adult.toml"
MLP = (108, 64, 64, 2)
BATCH, FORGOTTEN = 64, 100


def adult(folder: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    """The training and the holdout rows, with standardised numbers and one-hot categories."""
    split = read_config(CONFIG).data.model_copy(update={"unit_rows": False}).load(folder, Named(), 0)
    classes = np.unique(split.training.y)
    return [(np.array(part.x, np.float32), classes.searchsorted(part.y)) for part in (split.training, split.holdout)]


def references(folder: Path, count: int, epochs: int, repeats: int) -> dict[str, Any]:
    # Imported late, to keep it out of the memory figures.
    from benchmarks import torch_peers

    (x, y), (holdout_x, holdout_y) = adult(folder)
    sizes = (x.shape[1], *MLP[1:])
    data, request = ju.Dataset(x, y), ju.Request.rows(range(FORGOTTEN))
    recipe = ju.Recipe(lambda key: nets.mlp(sizes, key=key), optax.adam(1e-3), epochs=epochs, batch_size=BATCH)
    peer = partial(torch_peers.trained_mlps, sizes, x[FORGOTTEN:], y[FORGOTTEN:], BATCH)

    def trial(fused: bool, threads: int) -> float:
        return min(timed(lambda: peer(epochs=1, seeds=[0], fused=fused, threads=threads))[0] for _ in range(3))

    trials = {setting: trial(*setting) for setting in product((True, False), sorted({1, os.cpu_count() or 1}))}
    fused, threads = min(trials, key=trials.__getitem__)
    calls = {
        "jaxunlearn": lambda seed: list(audit.references(recipe, data, request, count=count, seed=seed)),
        "torch": lambda seed: peer(
            epochs=epochs, seeds=range(seed * count, (seed + 1) * count), fused=fused, threads=threads
        ),
    }
    timings = measure(calls, repeats=repeats)
    ours, theirs = timings.values()
    accuracies = {
        "jaxunlearn": [(model.predict(holdout_x) == holdout_y).mean() for model in ours.value],
        "torch": [(torch_peers.predictions(network, holdout_x) == holdout_y).mean() for network in theirs.value],
    }
    for name, timing in timings.items():
        accuracy = f"{np.mean(accuracies[name]):.2%} ± {np.std(accuracies[name]):.2%}"
        print(f"{name}: {timing.first:.1f} s cold, {timing.median:.1f} s warm, holdout accuracy {accuracy}")
    return {
        "models": count,
        "sizes": sizes,
        "rows": len(x) - FORGOTTEN,
        "epochs": epochs,
        "batch_size": BATCH,
        "cold": against(f"{count} references, cold", theirs.first / ours.first, 6, 12),
        "warm": against(f"{count} references, warm", theirs.median / ours.median, 6, 12),
        "calls": {name: timing.as_json() for name, timing in timings.items()},
        "holdout_accuracy": {name: {"mean": np.mean(each), "std": np.std(each)} for name, each in accuracies.items()},
        "torch_setting": {"fused": fused, "threads": threads},
        "torch_trials": [{"fused": key[0], "threads": key[1], "seconds": value} for key, value in trials.items()],
    }


class Stream:
    """Rows made as they are asked for. A memory map would do, but its pages would count as this process's memory."""

    def __init__(self, rows: int) -> None:
        self.rows, self.patterns = rows, np.random.default_rng(0).standard_normal((1009, MLP[0]), np.float32)

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        return self.patterns[positions % len(self.patterns)]


def losses(rows: int) -> dict[str, Any]:
    """One cold and one warm pass, in a process that has done nothing else."""
    model = jax.block_until_ready(nets.mlp(MLP, key=jax.random.key(0)))
    data, compilations = ju.Dataset(Stream(rows), np.arange(rows) % 2), []

    def listen(event: str, duration_secs: float, **details: Any) -> None:
        if event.endswith("backend_compile_duration"):
            compilations.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    timing = measure({"losses": lambda _: audit.per_sample_loss(model, data).mean()}, repeats=1)["losses"]
    print(
        f"per_sample_loss, {rows:,} rows: {timing.first:.2f} s cold, {timing.median:.2f} s warm, "
        f"peak {peak_bytes() / 1e6:.0f} MB, compilations: {len(compilations)}"
    )
    return {
        "rows": rows,
        "input_bytes": rows * MLP[0] * 4,
        "seconds": timing.as_json(),
        "peak_bytes": peak_bytes(),
        "compilations": len(compilations),
        "programs": compilations,
    }


def main() -> None:
    parser = arguments(__doc__, "audit_references", data="adult/", repeats=2)
    parser.add_argument("--count", type=positive, default=32)
    parser.add_argument("--epochs", type=positive, default=5)
    args = parser.parse_args()
    needs.require(parser, needs.file(args.data / "adult" / "adult.data"), needs.package("torch"), needs.cpu)
    if os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        parser.error("A compilation cache would warm the cold calls. Unset JAX_COMPILATION_CACHE_DIR.")
    passes = [alone(losses, rows) for rows in (100_000, 1_000_000)]
    figures = {"references": references(args.data, args.count, args.epochs, args.repeats), "per_sample_loss": passes}
    record(args.out, figures, "torch")


if __name__ == "__main__":
    main()
