"""The file of a sweep: its finished points, and the proof that a later call goes on with the same sweep."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax

from jaxunlearn.checkpoint.atomic import folder_at
from jaxunlearn.checkpoint.staging import make_folder, replace_file, staged
from jaxunlearn.core.data.dataset import Dataset, sample_of
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, StorageError
from jaxunlearn.core.limits import parsed
from jaxunlearn.core.text import read_text
from jaxunlearn.experiment.benchmark.identity import identity_of
from jaxunlearn.experiment.benchmark.point import Contest, Point, Record
from jaxunlearn.experiment.results.environment import environment
from jaxunlearn.training.digests import digest_of

FORMAT_VERSION = 2
NAME = "timings.json"
_MOST_BYTES = 2**28
_JAX_SETTINGS = ("jax_enable_x64", "jax_default_matmul_precision", "jax_disable_jit", "jax_disable_most_optimizations")


class Journal:
    """Everything in the file is checked before anything in it changes.

    Args:
        plan: Each point of this call, with what its request does to its rows.
    """

    def __init__(self, out: Any, contest: Contest, plan: Mapping[Point, Change]) -> None:
        if jax.process_count() > 1:
            raise InputError("Several processes could disagree about what out holds, and hang. Pass out=None.")
        path = folder_at(out)
        self.path = path if path.suffix.lower() == ".json" and not path.is_dir() else path / NAME
        self._contest, self._plan = contest, plan
        # Now, since a trainer or a method may change what it reads as it runs.
        self._trainer, self._methods = identity_of((contest.trainer, contest.retrains)), identity_of(contest.methods)
        settings = [jax.config.values.get(name) for name in _JAX_SETTINGS], os.environ.get("XLA_FLAGS", "")
        self._head = environment() | {"repeats": contest.repeats, "references": contest.references}
        self._head |= {"seed": contest.seed, "jax_settings": _digest(settings), "methods": self._methods.digest}
        self._head |= {"metrics": identity_of(contest.metrics).digest}
        self._head |= {"validation": _rows(contest.validation), "holdout": _rows(contest.holdout)}
        self._data = {point: _after(point, change) for point, change in plan.items()}
        self._finished: dict[Point, Record] = {}
        try:
            make_folder(self.path.parent)
            with staged(self.path.parent):  # a folder that cannot be written shows before any training
                pass
        except OSError as error:
            raise InputError(f"Cannot write {self.path}: {error.strerror}. Choose another out.") from error

    def resumed(self, rows_of: Callable[[int], Dataset]) -> dict[Point, list[Record]]:
        """The records of the points that need not run again."""
        if not self.path.exists():
            return {}
        earlier = self._read()
        if others := [name.replace("_", " ") for name, value in self._head.items() if earlier.get(name) != value]:
            self._refuse(f"with other {' and '.join(others)}")
        if not self._methods.whole:
            self._refuse("with a method that reads arrays or files, and so cannot be shown to be the same")
        for entry in earlier["points"]:
            if (point := next((each for each in self._plan if each.place == entry["place"]), None)) is None:
                self._refuse(f"at {entry['place']}, which this call leaves out")
            if entry["data"] != self._data[point]:
                self._refuse(f"with other data or another request, at {point}")
            records = [each for each in earlier["records"] if entry["place"].items() <= each.items()]
            self._finished[point] = entry | {"records": records}
        if not self._trainer.whole or earlier["trainer"] != self._trainer.digest:
            self._require_same_weights(rows_of)
        if earlier["trainer"] != self._trainer.digest:
            # The same weights may now come at another speed.
            for point, entry in self._finished.items():
                entry["records"] = self._contest.retimed(point, rows_of(point.rows), entry["records"])
        return {point: entry["records"] for point, entry in self._finished.items()}

    def add(self, point: Point, records: list[Record], witnesses: dict[str, str]) -> None:
        # An error's own words may quote the request.
        records = [each | {"note": None} for each in records]
        entry = {"place": point.place, "data": self._data[point], "retrained_weights": witnesses}
        self._finished[point] = entry | {"records": records}
        entries = [dict(self._finished[each]) for each in self._plan if each in self._finished]
        contents = {"format_version": FORMAT_VERSION, **self._head, "trainer": self._trainer.digest}
        contents |= {"records": [record for each in entries for record in each.pop("records")], "points": entries}
        text = json.dumps(contents | {"checksum": _digest(contents)}, indent=1, allow_nan=False)
        try:
            replace_file(self.path, f"{text}\n".encode())
        except OSError as error:
            raise StorageError(f"Cannot write {self.path}: {error.strerror}. Make room, and call again.") from error

    def _read(self) -> dict[str, Any]:
        try:
            contents = parsed(read_text(self.path, most_bytes=_MOST_BYTES))
        except ValueError:
            contents = None
        if not isinstance(contents, dict) or contents.pop("checksum", None) != _digest(contents):
            raise InputError(
                f"{self.path} is not as ju.benchmark wrote it, and would be lost. Choose another out, or delete it."
            )
        if contents["format_version"] != FORMAT_VERSION:
            self._refuse("by another version of jaxunlearn")
        return contents

    def _require_same_weights(self, rows_of: Callable[[int], Dataset]) -> None:
        """So a trainer whose fault at one point was mended goes on from there, but one that trains otherwise cannot."""
        point = min(self._finished, key=lambda each: each.rows)
        contest, then = self._contest, self._finished[point]["retrained_weights"]
        # With retrains of their own, the trainer's weights were never seen without the forgotten rows.
        seen = any(each is contest.trainer for each in contest.retrains.values())
        if (
            not seen
            or {label: contest.witness(point, rows_of(point.rows), label) for label in contest.retrains} != then
        ):
            self._refuse("with another trainer, or with one that cannot be shown to be the same")

    def _refuse(self, how: str) -> NoReturn:
        raise InputError(
            f"{self.path} holds points that were timed {how}. It is unchanged. Choose another out, or delete it to "
            "start again."
        )


def _after(point: Point, change: Change) -> str:
    """Of the rows that the request leaves. A hash of those before it would be computed from forgotten ones."""
    devices = point.mesh and [device.id for device in point.mesh.devices.flat]
    return _digest([_rows(change.after), len(change.forget), bool(change.classes), len(change.columns), devices])


def _rows(data: Dataset | None) -> str | None:
    if data is None:
        return None
    # The same values train at another speed if they are sparse or of another dtype.
    form = [(type(each).__name__, each.dtype.name, each.shape) for each in jax.tree.leaves(sample_of(data))]
    # As lists, since the width of an array of text may be that of a forgotten value.
    keys = [None if each is None else each.tolist() for each in (data.ids, data.subjects, data.clients)]
    return digest_of((data.row_hashes, data.weights), repr((form, keys)))


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
