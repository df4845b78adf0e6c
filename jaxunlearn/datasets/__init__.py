"""Image data sets, each read into a `Dataset` of uint8 NHWC images."""

from typing import TYPE_CHECKING

from jaxunlearn.core.lazy import lazy_names

if TYPE_CHECKING:
    from jaxunlearn.datasets.idx import read_idx
    from jaxunlearn.datasets.npz import read_npz
    from jaxunlearn.datasets.parquet import read_parquet
    from jaxunlearn.datasets.tfds import load

__all__ = ["load", "read_idx", "read_npz", "read_parquet"]

__getattr__ = lazy_names(
    __name__, {"idx": ("read_idx",), "npz": ("read_npz",), "parquet": ("read_parquet",), "tfds": ("load",)}
)
