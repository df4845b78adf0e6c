"""Images in a NumPy archive."""

import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import InputError
from jaxunlearn.datasets.arrays import member, opened
from jaxunlearn.datasets.images import File, image_dataset, local_path, require_fits


def read_npz(path: File, *, x: str = "x", y: str = "y", ids: str | None = None, subjects: str | None = None) -> Dataset:
    """The arrays of those names in a .npz file. Without `ids`, a row's id is its position. Nothing is unpickled."""
    path = local_path("path", path)
    with opened(path) as archive:
        if isinstance(archive, np.ndarray):
            raise InputError(f"{path} holds one bare array. Write it with numpy.savez(path, x=images, y=labels).")
        entries = archive.zip.infolist()
        require_fits(path, sum(each.file_size for each in entries if each.filename.removesuffix(".npy") in (x, y)))
        images, labels = member(archive, path, x), member(archive, path, y)
        keys = {key: member(archive, path, name) for key, name in {"ids": ids, "subjects": subjects}.items() if name}
    return image_dataset(path, images, labels, **keys)
