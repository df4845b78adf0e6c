"""A config with a `[benchmark]`, as a call of `ju.benchmark`."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.request import Request
from jaxunlearn.core.errors import InputError
from jaxunlearn.experiment.benchmark.journal import NAME
from jaxunlearn.experiment.benchmark.sweep import benchmark
from jaxunlearn.experiment.benchmark.timings import Timings
from jaxunlearn.experiment.config import requests
from jaxunlearn.experiment.config.benchmark import BenchmarkSettings
from jaxunlearn.experiment.config.file import Config
from jaxunlearn.experiment.config.split import Split, stream

PLOT = "timings.png"


def sweep(config: Config, asked: BenchmarkSettings, folder: Path, out: Path, *, progress: bool) -> Timings:
    """`folder` is where the config's paths start."""
    if (out / PLOT).exists() and not (out / NAME).exists():
        raise InputError(
            f"{out} holds {PLOT!r} but no {NAME!r}, and it would be lost. Choose another --out, or move it."
        )
    named = requests.named(config.requests, folder)
    split = config.split(folder, progress=progress)
    if asked.rows:
        # Files are often sorted by label, and every point must hold the rows that a request lists.
        order = stream(config.seed, "sweep").permutation(len(split.training))
        pinned = named.rows(split.training.ids, split.training.subjects)
        order = order[np.argsort(~pinned[order], kind="stable")]
        split = dataclasses.replace(split, training=split.training[order], unscaled=split.unscaled[order])
    counts: Sequence[int | None] = asked.counts or (None,)
    trainer, retrainer = config.model.trainers(split, progress=False)
    return benchmark(
        trainer,
        split.training,
        [partial(_request, config, split, folder, count) for count in counts],
        {entry.title: entry.build() for entry in config.methods},
        rows=asked.rows,
        meshes=None if asked.devices is None else map(_mesh, asked.devices),
        validation=split.validation,
        holdout=split.holdout,
        out=out / NAME,
        retrain={config.retrain_title: retrainer},
        references=config.audit.references if "audit" in config.model_fields_set else 0,
        repeats=config.repeats,
        seed=config.seed,
        progress=progress,
    )


def _request(config: Config, split: Split, folder: Path, count: int | None, data: Dataset) -> Request:
    entries = [
        each.model_copy(update={"count": count}) if count and getattr(each, "count", None) else each
        for each in config.requests
    ]
    poisoned = None if split.poisoned is None else split.poisoned[np.isin(split.poisoned.ids, data.ids)]
    return requests.combined(entries, dataclasses.replace(split, training=data, poisoned=poisoned), folder, config.seed)


def _mesh(count: int) -> Mesh:
    if count > len(devices := jax.local_devices()):
        raise InputError(
            f"benchmark.devices asks for {count:,}, but JAX finds {len(devices):,}. Ask for fewer or, on a CPU, set "
            "JAX_NUM_CPU_DEVICES for virtual ones."
        )
    return Mesh(np.array(devices[:count]), ("devices",))
