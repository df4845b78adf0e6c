"""An estimator as the bytes of a skops archive, which are the same each time, and back."""

import io
import json
import warnings
import zipfile
from typing import Any

import numpy as np

from jaxunlearn.checkpoint.estimators.bounds import require_sound_trees
from jaxunlearn.checkpoint.estimators.packing import packed
from jaxunlearn.checkpoint.estimators.state import held_by, is_named, name_of, state_digest
from jaxunlearn.checkpoint.estimators.trust import found, untrusted
from jaxunlearn.checkpoint.estimators.versions import SCHEMA, nodes_of, renew_attributes, renewed_archive
from jaxunlearn.core.errors import StorageError, UnlearningError, listed

_VERSION = "scikit-learn"
_UNSHARED = ("JsonNode", "TypeNode", "FunctionNode", "TupleNode")


def export_estimator(estimator: Any) -> np.ndarray:
    """A vector of bytes, from an estimator, fitted or not, or from a list or dict of estimators and arrays.

    It is loaded back and compared before it is returned, so what would not load is refused now.
    """
    import skops.io

    what = type(next((part for part in held_by(estimator) if hasattr(part, "fit")), estimator)).__name__
    _require_importable(estimator, what)
    try:
        archive = _canonical(skops.io.dumps(packed(estimator)))
        loaded = skops.io.loads(archive, trusted=skops.io.get_untrusted_types(data=archive))
    except (UnlearningError, MemoryError):
        raise
    except Exception as error:  # skops passes on whatever a foreign class raises.
        cause = "a part of it refers back to itself" if isinstance(error, RecursionError) else repr(error)
        raise StorageError(
            f"This {what} cannot be saved without pickle: {cause}. Replace the step at fault, or give its class a "
            "__getstate__ and a __setstate__ that use arrays and plain values."
        ) from error
    if state_digest(loaded) != state_digest(estimator):
        raise StorageError(
            f"This {what} cannot be saved without pickle: its {_first_lost(estimator, loaded)} would come back "
            "changed. Keep that state in arrays and plain values."
        )
    return np.frombuffer(archive, np.uint8)


def restore_estimator(
    saved: np.ndarray | bytes, trusted: Any = None, *, where: Any = "The checkpoint", any_version: bool = False
) -> Any:
    """What `export_estimator` was given.

    Args:
        trusted: What vouches for code other than scikit-learn's: an estimator, fitted or not, that holds the same
            classes and functions; a class or function; its full name; or a list of these.
        where: The place that it was read from, for messages.
        any_version: Load what another minor version of scikit-learn saved. Its private attributes change between
            them, so the caller must then check it, as `probes.repeats` does.
    """
    import sklearn
    import skops.io
    from sklearn.exceptions import InconsistentVersionWarning

    archive, version = bytes(saved), None
    try:
        with zipfile.ZipFile(io.BytesIO(archive)) as files:
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in files.infolist()):
                raise ValueError("it is compressed, and could be of any size")
        if (version := saved_version(archive)) and not any_version:
            raise StorageError(
                f"{where} holds an estimator of scikit-learn {version}, which {sklearn.__version__} may read wrongly. "
                f"Install scikit-learn=={version}, or fit the model again on the rows that remain."
            )
        archive = renewed_archive(archive) if version else archive
        needed = skops.io.get_untrusted_types(data=archive)
        if unknown := untrusted(needed, trusted):
            raise StorageError(
                f"{where} names code that is not known to be safe: {listed(unknown, 20)}. If you trust it, pass the "
                "unfitted estimator as recipe=, or a list of it and those names."
            )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", InconsistentVersionWarning)
            estimator = skops.io.loads(archive, trusted=needed)
        require_sound_trees(estimator)
        if version:
            renew_attributes(estimator, where, version)
    except (UnlearningError, MemoryError):
        raise
    except Exception as error:
        needs = f"scikit-learn=={version}" if version else "the packages that it was saved with"
        raise StorageError(
            f"{where} holds an estimator that cannot be rebuilt: {error!r}. Install {needs}, or restore it from a "
            "backup."
        ) from error
    return estimator


def saved_version(saved: np.ndarray | bytes) -> str | None:
    """The version of scikit-learn that saved it, if that is not of the same minor release as this one."""
    import sklearn

    with zipfile.ZipFile(io.BytesIO(bytes(saved))) as files:
        version = files.read(_VERSION).decode()
    return None if version.split(".")[:2] == sklearn.__version__.split(".")[:2] else version


def _require_importable(estimator: Any, what: str) -> None:
    for part in held_by(estimator):
        code = part if is_named(part) else type(part)
        is_local = "<" in getattr(code, "__qualname__", "")
        is_replaced = getattr(code, "__module__", None) == "__main__" and found(name_of(code)) is not code
        if is_local or is_replaced:
            raise StorageError(
                f"This {what} cannot be saved: it holds {code.__qualname__}, which could not be found again by its "
                "name. No code is saved, so define it once, with def or class, at the top level of a module."
            )


def _first_lost(estimator: Any, loaded: Any) -> str:
    for ours, theirs in zip(held_by(estimator), held_by(loaded), strict=False):
        if type(ours) is not type(theirs):
            return name_of(type(ours))
    return "state"


def _canonical(archive: bytes) -> bytes:
    """skops names objects by their addresses and dates its files. Number them in order, and note our version."""
    import sklearn

    numbers: dict[int, int] = {}
    names: dict[str, str] = {}
    written = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as source, zipfile.ZipFile(written, "w") as target:
        schema = json.loads(source.read(SCHEMA))
        for node in nodes_of(schema):
            # Whether two equal strings or tuples are one object is chance.
            if (address := node.pop("__id__", None)) is not None and node["__loader__"] not in _UNSHARED:
                node["__id__"] = numbers.setdefault(address, len(numbers) + 1)
            if "file" in node:
                node["file"] = names.setdefault(node["file"], str(len(names)))
        for old, new in names.items():
            target.writestr(zipfile.ZipInfo(new), source.read(old))
        target.writestr(zipfile.ZipInfo(SCHEMA), json.dumps(schema, separators=(",", ":")))
        target.writestr(zipfile.ZipInfo(_VERSION), sklearn.__version__)
    return written.getvalue()
