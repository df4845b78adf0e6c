"""One record of a source, and how several of them become a batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxunlearn.core.data import batches, raw
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.errors import listed

# The entries of a dict or a tuple that are not inputs, such as the label.
Fields: TypeAlias = tuple[str | int, ...]
# A batch of inputs, and the values of each field in those rows.
Read: TypeAlias = tuple[Batch, dict[str | int, Any]]

_DECODE = "grain.MapDataset.source(source).map(decode)"


class RecordError(Exception):
    """What is wrong with a record, as the end of a sentence. Whoever read it knows which one it was."""


def stacked(record_at: Callable[[int], Any], positions: Sequence[int], fields: Fields, like: Read | None) -> Read:
    """Those records, each of which must have the form of `like`, or else of the first. Only its fields are kept."""
    leaves: list[np.ndarray] = []
    values: dict[str | int, list[Any]] = {key: [] for key in (fields if like is None else like[1])}
    plain = None
    items: list[Any] = []
    for row, position in enumerate(positions):
        record = record_at(position)
        # The usual record, an array like the one before, is spared checks that cost more than a small row's reading.
        if plain and type(record) is np.ndarray and (record.shape, record.dtype) == plain:
            leaves[0][row] = record
            continue
        x, named = _arrays(record, fields, None if like is None else like[0])
        named = {key: as_field(named[key], key) for key in values}
        like = like or (
            x if raw.is_raw(x) else jax.tree.map(lambda part: part[None], x),
            {key: value[None] for key, value in named.items()},
        )
        for key, value in named.items():
            usual = like[1][key]
            if value.shape != usual.shape[1:] or (value.dtype.kind == "U") != (usual.dtype.kind == "U"):
                raise _other_form({key: value}, {key: usual})
            values[key].append(value)
        if raw.is_raw(x):
            items.append(x)
            continue
        if not leaves:
            expected, structure = jax.tree.flatten(like[0])
            leaves = [np.empty((len(positions), *part.shape[1:]), part.dtype) for part in expected]
        parts, found = jax.tree.flatten(x)
        if len({found, structure}) > 1:
            raise _other_form(x, like[0])
        # Copied at once, since a source may hand out the same buffer for its next record.
        for whole, part in zip(leaves, parts, strict=True):
            if part.shape != whole.shape[1:] or part.dtype != whole.dtype:
                raise _other_form(x, like[0])
            whole[row] = part
        plain = (x.shape, x.dtype) if type(record) is np.ndarray else None
    batch = np.concatenate(items) if items else jax.tree.unflatten(structure, leaves)
    return batch, {key: np.array(column) for key, column in values.items()}


def as_like(x: Batch, like: Batch) -> Batch:
    """A source's batch, whose raw rows must be valid and, with `like`, of that kind."""
    if raw.is_raw(like) and isinstance(x, np.ndarray) and not raw.is_raw(x):
        x = raw.batch_of(x)  # images that happen to be of one size
    if raw.is_raw(x) and (faults := raw.faults(x, raw.kind_of(like))):
        raise RecordError(f"{next(iter(faults.values()))}.")
    return x


def separated(answer: Any, fields: Fields) -> tuple[Any, dict[str | int, Any]]:
    """The inputs of a record or a batch, and its fields. If those leave one entry, it is the input itself."""
    if not fields:
        return answer, {}
    parts = batches.parts_of(answer) if isinstance(answer, Mapping | tuple) else {}
    if missing := [key for key in fields if key not in parts]:
        has = f"has only {listed(parts, 20)}" if parts else "is no dict or tuple"
        raise RecordError(f"{has}, so {listed(missing)} cannot name a part of it. Pass one that does, or the values.")
    if not (rest := {key: part for key, part in parts.items() if key not in fields}):
        raise RecordError(f"has nothing besides {listed(fields)}, so there are no inputs. Add them with {_DECODE}.")
    x = next(iter(rest.values())) if len(rest) == 1 else batches.like_parts(answer, rest)
    return x, {key: parts[key] for key in fields}


def as_field(value: Any, key: str | int) -> np.ndarray:
    """A private array of numbers or of text. Record files hold text as bytes."""
    try:
        array = np.array(value)
        array = np.strings.decode(array, "utf-8") if array.dtype.kind == "S" else array
    except (TypeError, ValueError) as error:
        raise RecordError(f"has a {key!r} that is neither an array of numbers nor UTF-8 text: {error}.") from error
    if array.dtype.kind not in "biufU":
        raise RecordError(f"has a {key!r} of type {type(value).__name__}, not numbers or text. Mend it with {_DECODE}.")
    return array


def _arrays(record: Any, fields: Fields, like: Batch) -> Read:
    """A text or an image comes as a batch of one."""
    if fields or record is None:
        _require_decoded(record, "is")
    x, named = separated(record, fields)
    # Record files hold anything as bytes, so only those that begin like an image's file are taken for one.
    opaque = isinstance(x, bytes | bytearray | memoryview) and like is None and not raw.is_image_file(bytes(x[:8]))
    if raw.is_raw(like) or (like is None and raw.is_row(x) and not opaque):
        return as_like(raw.opened(raw.batch_of([x])), like), named
    if not batches.is_several(x):
        x = _numbers(x, "has inputs that are" if fields else "is")
    elif x and (isinstance(x, tuple) or all(isinstance(key, str) for key in x)):
        parts = batches.parts_of(x).items()
        x = batches.like_parts(x, {key: _numbers(part, f"has an input {key!r} that is") for key, part in parts})
    else:
        raise RecordError(f"has the keys [{listed(x)}], but inputs need names. Give them some with {_DECODE}.")
    return x, named


def _require_decoded(value: Any, subject: str) -> None:
    if value is None:
        raise RecordError(
            f"{subject} None, as after Grain's .filter or an erasure. Leave such rows out of the source, or out of "
            "the Dataset with data[mask]."
        )
    if isinstance(value, bytes | bytearray | memoryview | str):
        apart = "" if subject == "is" else " If it is no input, drop it there, or name it as y=, ids= or subjects=."
        raise RecordError(
            f"{subject} {'text' if isinstance(value, str) else 'raw bytes'}, not numbers. Pass {_DECODE}, where "
            f"decode turns a record into arrays, as lambda record: np.frombuffer(record, np.float32) does.{apart}"
        )


def _numbers(value: Any, subject: str) -> np.ndarray:
    _require_decoded(value, subject)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise RecordError(f"{subject} no rectangular array: {error}. Make it one with {_DECODE}.") from error
    if not batches.is_real(array.dtype):
        raise RecordError(f"{subject} of type {type(value).__name__}, not real numbers. Convert it with {_DECODE}.")
    return array


def _other_form(record: Any, batch: Batch) -> RecordError:
    def form(tree: Any, first_axis: int) -> Any:
        return jax.tree.map(lambda part: f"{part.dtype} of shape {part.shape[first_axis:]}", tree)

    return RecordError(
        f"is {form(record, 0)}, but the other rows are {form(batch, 1)}. Restore it, or give all records one shape "
        f"and dtype with {_DECODE}. Images may differ in size if they come as PIL images or as files."
    )
