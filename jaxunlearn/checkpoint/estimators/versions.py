"""Bringing what an earlier minor version of scikit-learn saved up to date. `probes.py` checks the outcome."""

import inspect
import io
import json
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxunlearn.checkpoint.estimators.state import held_by
from jaxunlearn.core.errors import StorageError, listed

SCHEMA = "schema.json"
# Since 1.10, trees and forests can split on categories. These are None in one that does not.
_WITHOUT_CATEGORIES = ("is_categorical_", "_categorical_encoder", "_preprocessor", "_categorical_counts")


def renewed_archive(archive: bytes) -> bytes:
    """With the changes that must be made before skops can rebuild it."""
    from sklearn._loss._loss import CyLossFunction
    from sklearn.tree._tree import NODE_DTYPE

    with zipfile.ZipFile(io.BytesIO(archive)) as source:
        files = {name: source.read(name) for name in source.namelist()}
    schema = json.loads(files[SCHEMA])
    for node in nodes_of(schema):
        # 1.8 names this module without its package.
        if node.get("__module__") == "_loss":
            node["__module__"] = CyLossFunction.__module__
        elif node["__loader__"] == "TreeNode" and "split_kind" in NODE_DTYPE.names:
            _allow_categories(node, files, NODE_DTYPE)
    written = io.BytesIO()
    with zipfile.ZipFile(written, "w") as target:
        for name, contents in (files | {SCHEMA: json.dumps(schema).encode()}).items():
            target.writestr(name, contents)
    return written.getvalue()


def renew_attributes(estimator: Any, where: Any, version: str) -> None:
    """A setting that is new, or was only a placeholder, takes its default. One that has gone must not be ignored."""
    for part in held_by(estimator):
        if not (hasattr(type(part), "get_params") and type(part).__module__.startswith("sklearn.")):
            continue
        own, parameters = vars(part), inspect.signature(type(part)).parameters
        if {"tree_", "estimators_"} & set(own) and "categorical_features" in set(parameters) - set(own):
            own.update(dict.fromkeys(_WITHOUT_CATEGORIES))
        unset = {name for name, value in own.items() if isinstance(value, str) and value == "deprecated"}
        for name, parameter in parameters.items():
            if (name not in own or name in unset) and parameter.default is not parameter.empty:
                own[name] = parameter.default
        # Only an unfitted estimator is fitted again.
        public = {name for name in own if not name.startswith("_")}
        if any(name.endswith("_") for name in public) or not (gone := public - unset - set(parameters)):
            continue
        # Some constructors store more than their arguments.
        made = vars(type(part)(**{name: own[name] for name in parameters if name in own}))
        if lost := sorted(name for name in gone if name not in made and own[name] is not None):
            raise StorageError(
                f"{where} holds a {type(part).__name__} of scikit-learn {version} with {listed(lost)}, which this "
                f"version does not take. Install scikit-learn=={version}, or fit the model again."
            )


def nodes_of(schema: Any) -> Iterator[dict[str, Any]]:
    waiting = [schema]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            if isinstance(value.get("__loader__"), str):
                yield value
            waiting.extend(value.values())
        elif isinstance(value, list):
            waiting.extend(value)


def _allow_categories(tree: dict[str, Any], files: dict[str, bytes], layout: np.dtype) -> None:
    """A Tree of 1.10 takes each column's number of categories, and each node's kind of split. −1 is none."""
    arguments, stored = tree["__reduce__"]["args"]["content"], tree["content"]["content"]["nodes"]
    if len(arguments) != 3:
        return
    old = np.load(io.BytesIO(files[stored["file"]]))
    new = np.zeros(len(old), layout)
    for name in old.dtype.names:
        new[name] = old[name]
    new["split_kind"] = np.where(old["left_child"] == -1, -1, 0)
    width = int(arguments[0]["content"])
    counts = {key: value for key, value in stored.items() if key != "__id__"} | {"file": f"no categories {width}"}
    arguments.append(counts)
    for node, array in ((stored, new), (counts, np.full(width, -1))):
        np.save(written := io.BytesIO(), array)
        files[node["file"]] = written.getvalue()
