"""Image sets through tensorflow-datasets.

Prepared sets are found by folder, because its own look-up of an unknown name asks Google Cloud Storage.
"""

import contextlib
import hashlib
import os
import re
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import InputError, UnsupportedError, listed
from jaxunlearn.core.extras import require_extra
from jaxunlearn.core.limits import parsed
from jaxunlearn.core.text import read_text, suggestion
from jaxunlearn.datasets.images import File, image_dataset, local_path, stacked

_STANDARD = ("mnist", "fashion_mnist", "cifar10", "cifar100")
_VERSION = r"\d+\.\d+\.\d+"
_NAME = re.compile(rf"(?P<folder>\w+(/\w[\w.=-]*)?)(:(?P<version>{_VERSION}))?")
_BATCH_ROWS = 1024
_MOST_NOTE_BYTES = 2**20


def load(name: str, split: str = "train", *, data_dir: File | None = None) -> Dataset:
    """One split of a tensorflow-datasets image set. Needs the `tfds` extra.

    Preparation shuffles records, so rows are put in an order that does not depend on it. A set with an `id` feature
    keeps those ids and is sorted by them. Any other is sorted by a hash of each row, and numbered from 0.

    Args:
        name: "name", "name/config" or either with ":1.2.3", of a prepared set. Without a config, its default one.
            "mnist", "fashion_mnist", "cifar10" and "cifar100" are downloaded and prepared if need be, which takes
            TensorFlow.
        data_dir: By default `$TFDS_DATA_DIR`, or else ~/tensorflow_datasets.
    """
    if not isinstance(name, str) or not (parts := _NAME.fullmatch(name)):
        raise InputError(f"name must look like 'cifar10', 'name/config' or 'name:1.0.0', not {name!r}.")
    default = os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")
    root = local_path("data_dir", default if data_dir is None else data_dir)
    # TensorFlow, if TFDS starts it, would otherwise reserve nearly all of a GPU's memory.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    tfds = require_extra("tensorflow_datasets", "tfds")
    folder = _newest(named := root / parts["folder"], parts["version"]) or _newest_of_default(named, parts["version"])
    folder = folder or _prepare(tfds, name, root)
    try:
        return _read(tfds, folder, split)
    except (InputError, UnsupportedError):
        raise
    # TFDS, protobuf, ArrayRecord and TensorFlow each have errors of their own, with no common base.
    except Exception as error:
        raise InputError(f"Cannot read {folder} ({error}). Delete that folder and prepare the set again.") from error


def _newest(folder: Path, version: str | None) -> Path | None:
    found = [info.parent for info in folder.glob(f"{version or '*'}/dataset_info.json")]
    versions = [each for each in found if re.fullmatch(_VERSION, each.name)]
    return max(versions, key=lambda each: tuple(map(int, each.name.split("."))), default=None)


def _newest_of_default(folder: Path, version: str | None) -> Path | None:
    """TFDS notes which config is the default whenever it prepares one."""
    if not (note := folder / ".config" / "metadata.json").exists():
        return None
    text = read_text(note, most_bytes=_MOST_NOTE_BYTES)
    try:
        return _newest(folder / parsed(text)["default_config_name"], version)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{note} names no default config ({error}). Name one, as in '{folder.name}/config'."
        ) from error


def _prepare(tfds: Any, name: str, root: Path) -> Path:
    if name not in _STANDARD:
        infos = [*root.glob("*/*/dataset_info.json"), *root.glob("*/*/*/dataset_info.json")]
        prepared = sorted(f"{info.parents[1].relative_to(root).as_posix()}:{info.parent.name}" for info in infos)
        raise InputError(
            f"{name!r} is not prepared in {root}, which holds {listed(prepared, 15) or 'no sets'}. Prepare it with "
            f"tensorflow-datasets or pass data_dir; only {listed(_STANDARD)} are prepared for you."
        )
    _require_tensorflow(f"{name!r} is not prepared in {root}, and preparing it")
    # Otherwise it may ask its own bucket for metadata and for a prepared copy. TFDS has no public switch for that.
    bucket = tfds.core.utils.gcs_utils
    was_disabled, bucket._is_gcs_disabled = bucket._is_gcs_disabled, True  # noqa: SLF001
    try:
        builder = tfds.builder(name, data_dir=root, file_format="array_record")
        with contextlib.redirect_stdout(sys.stderr):
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    except (OSError, tfds.download.DownloadError) as error:
        raise InputError(f"Cannot prepare {name!r} in {root} ({error}). Check the connection and folder.") from error
    finally:
        bucket._is_gcs_disabled = was_disabled  # noqa: SLF001
    return Path(builder.data_dir)


def _require_tensorflow(task: str) -> None:
    if find_spec("tensorflow") is None:
        raise UnsupportedError(
            f"{task} needs TensorFlow. Install it with: pip install tensorflow. Or pass the data_dir of a copy "
            "prepared with file_format='array_record', or use read_idx, read_parquet or read_npz."
        )


def _read(tfds: Any, folder: Path, split: str) -> Dataset:
    builder = tfds.builder_from_directory(folder)
    info = builder.info
    if split not in list(info.splits):
        raise InputError(f"{folder} has no split {split!r}. {suggestion(str(split), info.splits)}")
    x, y = (info.supervised_keys or ("image", "label"))[:2]
    features = list(info.features.keys())
    if x not in features or y not in features or len(info.features[x].shape) != 3:
        raise InputError(
            f"{folder} needs an image {x!r} and a label {y!r}, but its features are {listed(features, 15)}. "
            "Name the right two in the builder's supervised_keys."
        )
    labels, keys = [], []

    def images() -> Iterator[np.ndarray]:
        for record in _records(tfds, builder, split):
            labels.append(_plain(record[y]))
            content = record[x].tobytes() + str(labels[-1]).encode()
            keys.append(_plain(record["id"]) if "id" in features else hashlib.sha256(content).hexdigest())
            yield record[x]

    pixels = stacked(folder, images(), info.splits[split].num_examples)
    if len(keys) != info.splits[split].num_examples:
        raise ValueError(f"it has {len(keys):,} of its {info.splits[split].num_examples:,} records")
    order = np.argsort(keys, kind="stable")
    ids = np.array(keys)[order] if "id" in features else None
    return image_dataset(folder, pixels[order], np.array(labels)[order], ids=ids)


def _records(tfds: Any, builder: Any, split: str) -> Iterator[Any]:
    if builder.info.file_format not in tfds.core.FileFormat.with_random_access():
        _require_tensorflow(f"{builder.data_dir} is in the TFRecord format, and reading that")
        yield from tfds.as_numpy(builder.as_dataset(split=split))
        return
    source = builder.as_data_source(split=split)
    for span in batches.spans(len(source), _BATCH_ROWS) if len(source) else ():
        yield from source.__getitems__(list(range(span.start, span.stop)))


def _plain(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else np.asarray(value).tolist()
